"""What each command does, one module or folder for each. The command line and Python both call these."""
