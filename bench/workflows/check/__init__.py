"""`bench check`: what every plugin must do, checked on tiny models."""
