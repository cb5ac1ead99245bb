"""Turns records into leaderboards: collects and checks them, and ranks each defense by its strongest attack."""
