"""Lists the packages to install. The rest of the build is in pyproject.toml."""

from setuptools import find_packages, setup

# Users have attacks/ and defenses/ folders of their own, so ours install under bench.
FOLDERS = {"bench": "bench", **{f"bench.{name}": name for name in ("attacks", "defenses", "configs", "leaderboards")}}

setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{top}.{name}" for top, folder in FOLDERS.items() for name in find_packages(folder))],
)
