"""A stored cell runs again when code that it can run changes, and not otherwise. The runs use a copy of the source."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from places import ROOT

from bench.common import fingerprint

RUN = """
import json, sys, bench

class Counting(bench.Observer):
    def planned(self, pending, stored):
        print(json.dumps([cell.attack.name for cell in pending]))

bench.run("none", ["untrained", "distill:paper_mixes=false"], observers=[Counting()], **json.loads(sys.argv[1]))
"""


@pytest.fixture
def source(tmp_path):
    copy = shutil.copytree(ROOT / "bench", tmp_path / "bench")
    for name in ("attacks", "defenses", "configs"):
        shutil.copytree(ROOT / name, copy / name)
    return copy


def edit(file):
    file.write_text(file.read_text() + "\nEDITED = True\n")


def test_a_moved_file_still_counts_and_another_attack_does_not(source, world):
    def ran():
        settings = json.dumps(world.settings(flops=4e9, limit=4))
        environment = {**os.environ, "PYTHONPATH": str(source.parent)}
        done = subprocess.run(
            [sys.executable, "-c", RUN, settings],
            cwd=source.parent,
            env=environment,
            stdout=subprocess.PIPE,
            check=True,
        )
        return json.loads(done.stdout)

    (source / "models" / "cost").mkdir()
    moved = (source / "models" / "flops.py").rename(source / "models" / "cost" / "flops.py")
    for file in source.rglob("*.py"):
        file.write_text(file.read_text().replace("bench.models.flops", "bench.models.cost.flops"))
    assert ran() == ["untrained", "distill"]
    for name in ("attacks/learning/sem.py", "defenses/partition/solid.py", "report/formats.py", "ranking/rank.py"):
        edit(source / name)
    for file in (moved, source / "attacks/learning/untrained.py"):
        file.write_text("# A comment.\n" + file.read_text().replace('"""', '"""Reworded. ', 1))
    edit(source / "attacks/learning/finetune.py")  # distill builds on it.
    assert ran() == ["distill"]
    edit(moved)
    assert ran() == ["untrained", "distill"]


def test_a_package_with_no_source_is_an_error(source, monkeypatch):
    shutil.rmtree(source / "tasks")
    monkeypatch.setattr(fingerprint, "ROOT", source)
    with pytest.raises(RuntimeError, match="no source"):
        fingerprint.harness_digest.__wrapped__("tasks")
