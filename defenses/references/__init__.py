"""The two ends of every table: nothing secured, and everything."""
