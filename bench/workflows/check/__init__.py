"""What every plugin must do, checked on tiny models."""
