# What `bench regress` runs: the standard matrix, at a small size.
profile: nightly
defenses: [none, fully-secured, darknetz, sap-dp, solid, taylormlp]
attacks: [untrained, ft-all, ft-closed, ft-tuned, sem, sem-tuned, taylor-invert, table, linear-solve]
