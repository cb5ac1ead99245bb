# The SOLID paper's setting, for GPUs: every item of its 16 benchmarks, its hyperparameters, and no cap on the budget.
model: meta-llama/Llama-2-7b-chat-hf
seeds: [42, 1234, 20]
tasks: [piqa, winogrande, arc_easy, arc_challenge, hellaswag, lambada_openai, boolq, squadv2, openbookqa,
        nq_open, triviaqa, mbpp, humaneval, gsm8k, mmlu, bbh]
acc_norm: [hellaswag, openbookqa]  # Its Table 9 says only "accuracy", but its scores are these.
queries: solid-51k
complete_data: true
full_training: true
fidelity_tokens: 65_536
milestones: [0.1, 0.25, 0.5]
milestone_limit: 100
