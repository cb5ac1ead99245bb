# For machines that reach no dataset: model-written items and queries, with Python's own prose as bulk.
extends: quick
tasks: [offline_facts, offline_science, offline_causes, offline_stories, offline_last_word]
limit: 200
queries: offline
prose: articles
defaults:
  solid: {samples: 64}
  ft-all: {batch: 6}
  ft-closed: {batch: 6}
  sem: {batch: 12}
  ft-tuned: {batch: 3}
  distill: {batch: 3, paper_mixes: false}
  heal: {web: false}
