"""The pictures of `bench difficulty`, from figures with no model behind them."""

import math
import re

import pytest
import vl_convert

import bench
from bench.studies.difficulty.study import Difficulty

NAME = "a'b\"</text>$x$"


def study(layers=6):
    def measured(span, dd):
        return {"layers": list(span), "dd": dd, "by_seed": [dd - 0.5, dd + 0.5]}

    def grown(layer):
        change = [(layer + 1) * 2.0**step for step in range(layers - layer)]
        change[-1] = math.inf if layer == 1 else change[-1]  # As when float16 overflows.
        return {"layer": layer, "change": change, "relative": [value / 100 * bool(layer) for value in change]}

    points = [([NAME, "other"], 4, 0.9), (["darknetz"], 6, 0.7), (["solid"], 11, 0.25)]
    scatter = {"points": [{"defenses": names, "records": [], "dd": dd, "adr": adr} for names, dd, adr in points]}
    scatter |= {"group": "g", "profile": "quick", "attack": "sem:lr=1", "n": 3, "pearson": -0.99, "spearman": -1}
    return Difficulty(
        model=f"org/{NAME}",
        profile="quick",
        dtype="float32",
        study={},
        dd_none=3,
        dd_all=12,
        prefixes=[measured(range(size), 11 - 4 / size) for size in range(1, layers + 1)],
        placements=[measured([layer], 7 - layer / 2) for layer in range(layers)],
        chosen=[],
        amplification=[grown(layer) for layer in range(layers)],
        correlations=[scatter],
        left_out={},
    )


def test_each_picture_shows_its_figures_and_names_stay_text(tmp_path, monkeypatch):
    drawn, png = [], vl_convert.vegalite_to_png

    def also_as_svg(chart, **options):
        drawn.append(vl_convert.vegalite_to_svg(chart))
        return png(chart, **options)

    monkeypatch.setattr(vl_convert, "vegalite_to_png", also_as_svg)
    paths = bench.plot_difficulty(study(), tmp_path / "new")
    assert [path.name.removeprefix("org-a-b-text-x--")[:7] for path in paths] == ["dd.png", "amplifi", "adr-sem"]
    assert {path.read_bytes()[:4] for path in paths} == {b"\x89PNG"}
    by_layers, amplification, scatter = drawn
    assert "bottom layers redrawn: 2; DD (nats a token): 9" in by_layers
    assert "layer redrawn: 4; DD (nats a token): 5" in by_layers
    assert "output of layer: 5; Frobenius norm of the change: 24;" in amplification
    assert not re.search("NaN|Infinity", amplification)
    assert "DD (nats a token): 11; ADR: 25%" in scatter
    assert "&lt;/text&gt;$x$ (+1)</text>" in scatter
    assert "Pearson -0.99, Spearman -1.00" in scatter


def test_a_folder_that_cant_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(bench.InputError, match="Give --plots another folder"):
        bench.plot_difficulty(study(layers=1), tmp_path / "file")
