"""The classes and functions that defenses, attacks and games are written against."""
