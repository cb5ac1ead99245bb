"""Loads decoder-only language models, describes their structure, and runs them whole or in parts."""
