"""Profiles, matrices, query mixes and the texts that need no download, installed as `bench.configs`."""
