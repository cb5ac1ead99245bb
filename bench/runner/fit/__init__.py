"""Estimates whether a cell fits a machine, from a dry run (a trial) of its plugins on a narrow model."""
