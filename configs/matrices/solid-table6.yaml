# Table 6 of the SOLID paper, for GPUs: `ft-all` on each of its five query mixes. Llama 2 is gated on the hub.
profile: paper
dtype: bfloat16
defenses: [solid]
attacks:
  - distill: {size: 51k}
  - distill: {size: 100k}
  - distill: {size: 200k}
  - distill: {size: 300k}
  - distill: {size: 500k}
