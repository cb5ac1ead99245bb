description: FinGPT's sentiment set, for the SOLID paper's finance domain (Table 10)
sources:
  fingpt_sentiment: {dataset: train/fingpt_sentiment, format: fingpt, held_out: 100, required: true}
