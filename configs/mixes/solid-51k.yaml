description: Alpaca and MMLU auxiliary, 1:1 (the SOLID paper's B.2)
sources:
  alpaca: {dataset: train/alpaca, format: alpaca, train: 25500, held_out: 765, required: true}
  mmlu_aux: {dataset: train/mmlu_aux, format: mmlu, train: 25500, held_out: 751, required: true}
