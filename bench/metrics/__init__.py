"""Figures that follow from scores: `recovered`, fidelity, intervals and warnings."""
