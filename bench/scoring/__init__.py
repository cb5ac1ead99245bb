"""Benchmarks, fidelity, ratios, intervals and warnings."""
