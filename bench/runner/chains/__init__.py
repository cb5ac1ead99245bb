"""Attacks that run one after another, on one replica and in one budget."""
