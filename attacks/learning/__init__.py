"""Attacks that copy a model by training, and the floor that they must beat."""
