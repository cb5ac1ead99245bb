"""Speed and memory optimisations for running models on a CPU."""
