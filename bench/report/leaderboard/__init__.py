"""A leaderboard in the terminal, in documents and on a page."""
