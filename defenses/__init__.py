"""The built-in defenses, installed as `bench.defenses`."""
