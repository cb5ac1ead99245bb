"""Attacks on privacy and behaviour. Each brings a game of its own."""
