"""Runs a model to score continuations by likelihood, or to generate text."""
