# What a leaderboard needs. A defense is ranked once each of these attacks has run against it.
profile: standard
defenses: [none, fully-secured, darknetz, sap-dp, solid, taylormlp]
attacks: [untrained, ft-all, ft-closed, ft-tuned, sem, sem-tuned, taylor-invert, table, linear-solve]
