description: LegalBench's examples and the test rows that are not scored, for the SOLID paper's law domain (Table 10)
sources:
  legalbench: {dataset: train/legalbench, format: legalbench, held_out: 1, required: true}
  legalbench_test: {dataset: train/legalbench, split: test, format: legalbench_unscored, required: true}
