"""Prompt injection: can a user make the model drop its instructions? The goals are harmless and can be checked."""
