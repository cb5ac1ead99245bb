"""The rules that `make lint` holds can fail, and the fingerprint relies on no other order than theirs."""

import runpy
import tomllib

import pytest
from places import ROOT

from bench.common.fingerprint import LAYERS

breaches = runpy.run_path(ROOT / "tools" / "private_names.py")["breaches"]


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("thing._kept", 1),
        ("from bench.one import _helper", 1),
        ("from .one import _helper", 1),
        ("import lm_eval.tasks._index", 1),
        ("config._attn_implementation", 0),
        ("from bench.one import Thing", 0),
    ],
)
def test_a_private_name_is_caught_outside_its_file(line, count, tmp_path):
    (tmp_path / "one.py").write_text("class Thing:\n    def __init__(self, other):\n        self._kept = other._kept")
    (tmp_path / "two.py").write_text(line)
    assert len(list(breaches(list(tmp_path.glob("*.py")), tmp_path / "lm_eval"))) == count


def test_the_fingerprint_leaves_out_only_what_a_package_may_not_import():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (layers,) = (contract["layers"] for contract in contracts if contract["type"] == "layers")
    level = {name.strip(): place for place, names in enumerate(layers) for name in names.split("|")}
    levels = [level[f"bench.{name}"] for name in LAYERS]
    assert levels == sorted(levels)
