"""`bench new`: a plugin's package to start from."""
