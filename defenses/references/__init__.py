"""The two reference defenses, which secure nothing and everything."""
