"""Where cells run: in this process, over several ranks, or on a Ray cluster."""
