"""Removes secrets, paths and IP addresses from text before it is stored or logged."""

import os
import re

SHORTEST_SECRET = 8
_SECRET_NAME = re.compile(r"TOKEN\b|KEY\b|SECRET|PASSWORD", re.IGNORECASE)
CREDENTIALS = re.compile(r"(?<=://)(?!git@)[^/@\s]+@")


def without_secrets(text: str) -> str:
    """Remove Hugging Face tokens, credentials in URLs, and the values of environment variables such as HF_TOKEN."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return CREDENTIALS.sub("", re.sub(r"\bhf_[A-Za-z0-9]{30,}", "hf_...", text))


def without_paths(text: str) -> str:
    """Remove secrets and IP addresses, and shorten each absolute path to its last component."""
    text = re.sub(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?!\w|\.\d)", "HOST", without_secrets(text))
    return re.sub(r"(?<![\w./:-])(?:[A-Za-z]:)?(?:[/\\][^\s/\\'\"]+)+[/\\](?=[^\s/\\'\"])", "", text)
