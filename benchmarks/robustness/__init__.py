"""What do slow and dying ranks cost?"""
