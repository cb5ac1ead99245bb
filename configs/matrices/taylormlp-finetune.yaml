# The TaylorMLP paper's first attack (5.3, Table 5): learn the protected weights from downstream labels.
# The batch is the profile's, which is the paper's 128 under `paper`. The paper gives no weight decay.
tasks: [truthfulqa_mc1, mathqa, mmlu, openbookqa]
queries: taylormlp-downstream
defenses: [taylormlp]
attacks:
  - ft-closed: {labels: answers, lr: 1.0e-5, schedule: linear, warmup: 0, weight_decay: 0, epochs: 10}
