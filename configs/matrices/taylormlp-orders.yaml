# The TaylorMLP paper's sweep over the order N (Table 1, Figure 5). The table of prices gives each order's accuracy,
# latency, perplexity, KL and ROUGE-1, and the attack shows whether its coefficients give the weights away.
tasks: [truthfulqa_mc1, mathqa, mmlu, openbookqa]
defenses:
  - taylormlp: {order: 0}
  - taylormlp: {order: 2}
  - taylormlp: {order: 4}
  - taylormlp: {order: 6}
  - taylormlp: {order: 8}
attacks: [taylor-invert]
