"""Writing down what the bottom layers put out for each token."""
