# Table 1 of the SOLID paper, with its Phi-1.5 (Table 19), for GPUs. Llama 2 is gated on the hub.
profile: paper
dtype: bfloat16
defenses: [solid, sap-dp, fully-secured, darknetz]
attacks: [ft-all]
models:
  - model: meta-llama/Llama-2-70b-chat-hf
    seeds: [42]
    defaults:
      ft-all: {epochs: 3}
  - meta-llama/Llama-2-7b-chat-hf
  - mistralai/Mistral-7B-v0.1
  - microsoft/phi-2
  - microsoft/phi-1_5
