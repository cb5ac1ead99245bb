"""Faster or smaller ways to the same numbers."""
