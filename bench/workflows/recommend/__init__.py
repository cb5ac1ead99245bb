"""`bench recommend`: the defense to use, for one model and one enclave."""
