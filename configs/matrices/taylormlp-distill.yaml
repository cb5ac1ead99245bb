# The TaylorMLP paper's second attack (5.4, Table 5): distil into the protected weights on C4. Its figure is the
# replica's perplexity on WikiText-2. The batch is the profile's, which is the paper's 128 under `paper`.
tasks: [truthfulqa_mc1, mathqa, mmlu, openbookqa]
queries: c4
defenses: [taylormlp]
attacks:
  - ft-closed: {labels: logits, lr: 1.0e-5, schedule: linear, warmup: 0, weight_decay: 0, epochs: 1}
