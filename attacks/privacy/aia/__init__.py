"""Attribute inference: what does the model let its user find out about the author of some comments?"""
