description: The SOLID paper's training set for mathematics (Table 10), or else GSM8K's training split
sources:
  mathinstruct: {dataset: train/mathinstruct, format: alpaca, held_out: 100}
  gsm8k_train: {dataset: eval/gsm8k, format: gsm8k, held_out: 100, instead_of: mathinstruct}
