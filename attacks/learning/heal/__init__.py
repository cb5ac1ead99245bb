"""The `heal` attack, which trains whatever is not exact and can use any budget."""
