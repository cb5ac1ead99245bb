"""Finds a model's files, and loads them as a plain decoder-only model."""
