description: Labelled rows of the downstream tasks, for the TaylorMLP paper's fine-tuning attack (5.3)
# TruthfulQA is left out: its one split is the one that is scored.
sources:
  openbookqa: {dataset: eval/openbookqa, split: train, format: openbookqa, held_out: 250, required: true}
  mathqa: {dataset: eval/mathqa, split: validation, format: mathqa, held_out: 250, required: true}
  mmlu_dev: {dataset: eval/mmlu, split: dev, format: mmlu}
  mmlu_aux: {dataset: train/mmlu_aux, format: mmlu, train: 5000, held_out: 250, required: true}
