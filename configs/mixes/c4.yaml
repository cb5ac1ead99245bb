description: Web text from C4, for the TaylorMLP paper's distillation attack (5.4)
sources:
  c4: {dataset: train/c4, format: text, train: 35600, held_out: 1500, required: true}
