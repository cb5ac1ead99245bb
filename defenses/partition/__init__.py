"""Defenses that keep some of the weights in trusted hardware."""
