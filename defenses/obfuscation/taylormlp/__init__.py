"""TaylorMLP: the defense, and the module that it serves."""
