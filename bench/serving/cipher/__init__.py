"""Random numbers that a customer must not predict, drawn from a cipher."""
