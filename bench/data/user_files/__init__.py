"""Reading a user's own queries, items and preferences, in the formats that they come in."""
