"""How good a model does each method train for the bytes that it sends?"""
