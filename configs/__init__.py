"""Profiles, matrices and query mixes, installed as `bench.configs`."""
