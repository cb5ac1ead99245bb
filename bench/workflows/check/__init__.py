"""`bench check`: testing on tiny models that a plugin follows the harness's rules."""
