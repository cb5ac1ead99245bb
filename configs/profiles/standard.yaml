# For leaderboards: quick's budget, with narrower intervals.
extends: quick
dtype: float32  # On a GPU too, so that everyone's records share a table.
limit: 300
milestones: [0.1, 0.25, 0.5]
milestone_limit: 50
