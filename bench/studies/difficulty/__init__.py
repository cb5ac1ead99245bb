"""`bench difficulty`: how hard each choice of layers is to copy."""
