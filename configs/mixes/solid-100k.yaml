description: The 100k column of the SOLID paper's Table 6
sources:
  alpaca: {dataset: train/alpaca, format: alpaca, train: 50000, held_out: 765, required: true}
  mmlu_aux: {dataset: train/mmlu_aux, format: mmlu, train: 50000, held_out: 751, required: true}
