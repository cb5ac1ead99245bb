"""`bench export`: a checkpoint, split into what the customer gets and what stays secured."""
