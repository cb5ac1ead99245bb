description: The SOLID paper's training set for medicine (Table 10)
sources:
  medmcqa: {dataset: train/medmcqa, format: medmcqa, held_out: 100, required: true}
