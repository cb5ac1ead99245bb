"""`bench regress`: checks that a matrix of cells still gives the figures in its baseline."""
