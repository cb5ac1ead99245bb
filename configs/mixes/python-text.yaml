description: The English prose that ships with Python; nothing to download
sources:
  python-text: {dataset: python-text}
