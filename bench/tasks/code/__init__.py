"""Code benchmarks, and the sandbox that runs what a model writes."""
