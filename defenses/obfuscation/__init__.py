"""Defenses that release weights in disguise."""
