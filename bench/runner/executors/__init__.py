"""Executors, which run cells in this process, sharded over several processes, or on a Ray cluster."""
