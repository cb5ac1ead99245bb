"""Exports: a served model on disk, split into what the customer gets and what stays secured."""
