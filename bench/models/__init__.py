"""A decoder-only model: its parts, its weights, and running it whole or in parts."""
