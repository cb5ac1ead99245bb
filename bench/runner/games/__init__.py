"""The kinds of cell, and how each is scored."""
