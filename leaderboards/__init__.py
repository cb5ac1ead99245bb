"""The published entries and the nightly baseline, installed as `bench.leaderboards`."""
