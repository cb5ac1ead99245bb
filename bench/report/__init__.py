"""Presents records and leaderboards as tables, charts, pages and W&B runs."""
