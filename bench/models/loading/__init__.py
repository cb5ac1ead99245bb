"""Finding a model's files, and loading them as a plain decoder-only network."""
