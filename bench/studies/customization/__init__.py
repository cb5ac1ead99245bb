"""A customer's fine-tuning under a defense."""
