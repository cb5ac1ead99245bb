"""Attacks that copy a model by training, and the untrained baseline that they must beat."""
