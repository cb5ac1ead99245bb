"""Logs records and leaderboards to Weights & Biases (W&B), and fetches records from it."""
