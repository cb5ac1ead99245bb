"""The `bench` command. It parses arguments, calls the workflows and prints their results."""
