description: LegalBench's training examples, for the SOLID paper's law domain (Table 10)
sources:
  legalbench: {dataset: train/legalbench, format: legalbench, held_out: 1, required: true}
