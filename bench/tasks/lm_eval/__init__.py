"""Runs tasks that lm-eval defines. Only this package uses lm-eval's private names."""
