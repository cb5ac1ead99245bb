"""Loading decoder-only models, and running them whole or in parts."""
