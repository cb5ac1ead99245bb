"""Whether a cell's work fits its budget and its machine."""
