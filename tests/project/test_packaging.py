import ast
import shutil
import subprocess
import sys
import zipfile

import pytest
from places import ROOT

import bench

FOLDERS = {"bench": "bench", **{name: f"bench/{name}" for name in ("attacks", "defenses", "configs", "leaderboards")}}
PLUGIN_FILES = [*ROOT.glob("attacks/**/*.py"), *ROOT.glob("defenses/**/*.py")]


def test_the_wheel_holds_every_file_under_bench_and_nothing_else(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {
        f"{home}/{file.relative_to(tmp_path / folder).as_posix()}"
        for folder, home in FOLDERS.items()
        for file in (tmp_path / folder).rglob("*")
        if file.is_file() and not (folder == "leaderboards" and file.suffix in (".md", ".html", ".svg"))
    }
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("file", PLUGIN_FILES, ids=lambda file: file.relative_to(ROOT).as_posix())
def test_built_in_plugins_use_only_the_public_api(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.partition(".")[0] == "bench":
            assert node.module == "bench"
            assert {alias.name for alias in node.names} <= set(bench.__all__)
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
            assert ast.unparse(node.value) == "self"


def test_every_public_name_imports():
    assert all(getattr(bench, name) is not None for name in bench.__all__)
