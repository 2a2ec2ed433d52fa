"""How much memory and traffic does it take?"""
