"""The training loop that all attacks share."""
