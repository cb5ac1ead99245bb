"""Serving a deployment: the served model, metered queries, its secret keys, its cost to the vendor and its export."""
