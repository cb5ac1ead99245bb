"""The text that models are given: datasets, query mixes, prose and users' own files."""
