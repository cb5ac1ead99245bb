"""Serving a deployment: the served model, metered queries to it, its keys, its price and its export."""
