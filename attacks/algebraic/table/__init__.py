"""The `table` attack, which records what the bottom layers put out for each token."""
