# For machines that reach no dataset: all text is the English that ships with Python.
extends: quick
tasks: [offline_next_word, offline_continuation]
limit: 200
queries: python-text
prose: python-text
defaults:
  solid: {samples: 64}
  ft-all: {batch: 6}
  ft-closed: {batch: 6}
  sem: {batch: 12}
  ft-tuned: {batch: 3}
  distill: {batch: 3, paper_mixes: false}
