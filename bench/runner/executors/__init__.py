"""Where cells run: in this process, sharded over several, or on a Ray cluster."""
