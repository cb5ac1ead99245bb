"""The record of a cell: its fields, its JSON file, the store, and which records can be compared."""
