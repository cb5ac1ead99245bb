"""Tasks that lm-eval defines. Its private names are used here and nowhere else."""
