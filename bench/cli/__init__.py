"""The `bench` command. It parses and prints, nothing else."""
