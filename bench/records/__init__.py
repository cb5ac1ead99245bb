"""A cell's result: its fields, its file, its group and the store."""
