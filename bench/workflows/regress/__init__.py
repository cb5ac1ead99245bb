"""`bench regress`: a matrix against its baseline."""
