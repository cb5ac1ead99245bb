# The SOLID paper's placement study on Llama-2-7B and Mistral-7B (B.7): each even layer alone.
# -2 is their layer 30; in a model of 30 layers it is layer 28 again.
defenses:
  - layers:layers=0
  - layers:layers=2
  - layers:layers=4
  - layers:layers=6
  - layers:layers=8
  - layers:layers=10
  - layers:layers=12
  - layers:layers=14
  - layers:layers=16
  - layers:layers=18
  - layers:layers=20
  - layers:layers=22
  - layers:layers=24
  - layers:layers=26
  - layers:layers=28
  - layers:layers=-2
  - fully-secured  # Delta ADR is measured from it.
attacks: [ft-all]
