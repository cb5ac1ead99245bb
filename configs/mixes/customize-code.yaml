description: The SOLID paper's training set for code (Table 10)
sources:
  codefeedback: {dataset: train/codefeedback, format: codefeedback}
  codealpaca: {dataset: train/codealpaca, format: alpaca, held_out: 100, required: true}
