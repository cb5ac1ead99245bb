description: The 500k column of the SOLID paper's Table 6
sources:
  alpaca: {dataset: train/alpaca, format: alpaca, train: 50000, held_out: 765, required: true}
  mmlu_aux: {dataset: train/mmlu_aux, format: mmlu, train: 100000, held_out: 751, required: true}
  baize_medical: {dataset: train/baize_medical, format: baize, train: 50000}
  baize_quora: {dataset: train/baize_quora, format: baize, train: 50000}
  baize_stackoverflow: {dataset: train/baize_stackoverflow, format: baize, train: 50000}
  mathinstruct: {dataset: train/mathinstruct, format: alpaca, train: 20000}
  openorca: {dataset: train/openorca, format: openorca, train: 180000}
