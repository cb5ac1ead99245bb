"""Computes metrics from scores, with their confidence intervals and warnings."""
