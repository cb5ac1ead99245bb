"""Likelihoods and generation."""
