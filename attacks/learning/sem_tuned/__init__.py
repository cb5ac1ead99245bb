"""The `sem-tuned` attack: SEM with better queries, a better loss and a better optimiser, in the same budget."""
