"""The modules that prepared and converted models are made of.

Pickled models name these classes and their attributes, so neither may move or be renamed.
"""
