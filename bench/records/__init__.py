"""A cell's result: its fields, its file, the store, and which results belong together."""
