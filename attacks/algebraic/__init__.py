"""Attacks that solve for the secured weights."""
