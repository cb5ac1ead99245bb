description: Web text from C4, which `heal` adds to a run's queries. It is empty where C4 is out of reach
optional: true
sources:
  c4: {dataset: train/c4, format: text, train: 90000}
