"""Reads a user's own queries, evaluation items and preferences from JSON, CSV, text, Excel or Parquet files."""
