"""Renders a leaderboard for the terminal, as a document, or as a web page."""
