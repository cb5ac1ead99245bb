"""Dataset sources, query mixes and prompt formats."""
