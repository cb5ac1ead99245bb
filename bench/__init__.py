"""semiopen-bench."""
