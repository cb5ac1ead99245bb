"""SEM, done well: better queries, a better loss and a better optimiser, inside the same budget."""
