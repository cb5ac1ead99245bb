# For leaderboards: quick's budget, with narrower intervals.
extends: quick
limit: 300
