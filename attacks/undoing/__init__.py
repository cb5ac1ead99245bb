"""Attacks that undo the disguise of an offloaded matrix. They are told its kind, and never its secret keys."""
