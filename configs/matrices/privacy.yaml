# The SOLID paper's black-box attacks (B.10). Every other built-in defense but taylormlp serves what `none` does.
defenses: [none, sap-dp]
models:
  - {model: EleutherAI/pythia-70m, attacks: [mia]}
  - {model: HuggingFaceTB/SmolLM2-135M-Instruct, attacks: [aia, prompt-injection]}
