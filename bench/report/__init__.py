"""Records as tables, plots and W&B runs."""
