"""The benchmark tasks that models are scored on."""
