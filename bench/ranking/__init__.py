"""From records to leaderboards: collecting and checking them, and ranking defenses by their worst case."""
