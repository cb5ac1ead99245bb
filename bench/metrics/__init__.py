"""Figures that follow from scores, and how far they can be trusted."""
