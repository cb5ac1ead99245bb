"""Whether a cell fits a machine: a short trial of its plugins, and the memory that follows from it."""
