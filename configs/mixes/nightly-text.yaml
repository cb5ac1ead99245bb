description: Model-written prose that ships with the project, for regression runs
sources:
  nightly-text: {dataset: nightly-text}
