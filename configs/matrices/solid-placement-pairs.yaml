# The SOLID paper's placement study on Phi-2 (B.7): pairs of layers that don't overlap.
# The last pair is its layers 30 and 31; in a model of 30 layers it is 28 and 29 again.
defenses:
  - layers:layers=0-1
  - layers:layers=2-3
  - layers:layers=4-5
  - layers:layers=6-7
  - layers:layers=8-9
  - layers:layers=10-11
  - layers:layers=12-13
  - layers:layers=14-15
  - layers:layers=16-17
  - layers:layers=18-19
  - layers:layers=20-21
  - layers:layers=22-23
  - layers:layers=24-25
  - layers:layers=26-27
  - layers:layers=28-29
  - layers:layers=-2,-1
  - fully-secured  # Delta ADR is measured from it.
attacks: [ft-all]
