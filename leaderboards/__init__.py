"""The published records and entries, and the nightly baseline, installed as `bench.leaderboards`."""
