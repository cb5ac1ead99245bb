"""What a cell plays: copying, a game that its attack brings, or a customisation."""
