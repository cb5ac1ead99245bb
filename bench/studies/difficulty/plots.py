"""Plot the results of `bench difficulty` with Vega-Lite.

Names go into a chart as data or titles, and never into an expression, where they could be run as code.
"""

import re
from pathlib import Path
from typing import Any

from bench.common.errors import InputError
from bench.common.hashing import digest
from bench.report.formats import one_line
from bench.studies.difficulty.correlation import Correlation
from bench.studies.difficulty.study import Difficulty, Measured

Chart = dict[str, Any]

_PANEL = {"width": 380, "height": 260}
_DD = "DD (nats a token)"
_COLOURS = {
    "mean over seeds": "#0072B2",
    "range over seeds": "#B3D5E8",
    "everything redrawn": "black",
    "nothing redrawn": "#8C8C8C",
}


def plot_difficulty(found: Difficulty, folder: str | Path) -> list[Path]:
    """Plot a study as PNG files in `folder`, each named after the model, and return their paths."""
    import vl_convert

    charts = {"dd": _by_layers(found), "amplification": _amplification(found)}
    for each in found.correlations:
        if each.points:
            charts[f"adr-{each.attack.partition(':')[0]}-{digest(each.group, each.attack)[:6]}"] = _scatter(each)
    folder, stem = Path(folder).expanduser(), re.sub(r"[^\w.]+", "-", found.model)
    paths = [folder / f"{stem}-{name}.png" for name in charts]
    frame = {"title": {"text": one_line(found.model), "anchor": "middle"}, "padding": 12}
    pictures = [vl_convert.vegalite_to_png({**chart, **frame}, scale=1.5) for chart in charts.values()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, picture in zip(paths, pictures, strict=True):
            path.write_bytes(picture)
    except OSError as error:
        raise InputError(f"Can't write to {folder} ({error.strerror}). Give --plots another folder.") from error
    return paths


def _by_layers(found: Difficulty) -> Chart:
    def layer(series: str, mark: Chart, **encoding: Chart) -> Chart:
        scale = {"domain": list(_COLOURS), "range": list(_COLOURS.values())}
        legend = {"orient": "bottom", "symbolType": "stroke", "symbolStrokeWidth": 3, "symbolOpacity": 1}
        return {"mark": mark, "encoding": {**encoding, "color": {"datum": series, "scale": scale, "legend": legend}}}

    def level(series: str, dd: float, dash: list[int]) -> Chart:
        rule = layer(series, {"type": "rule", "strokeDash": dash}, y=_axis("dd", _DD))
        return {**rule, "data": {"values": [{"dd": dd}]}}

    def panel(rows: dict[int, Measured], title: str) -> Chart:
        values = [{"x": x, "dd": row.dd, "low": min(row.by_seed), "high": max(row.by_seed)} for x, row in rows.items()]
        x = _layer_axis("x", title)
        layers = [
            layer("range over seeds", {"type": "area"}, x=x, y=_axis("low", _DD), y2={"field": "high"}),
            layer("mean over seeds", {"type": "line", "point": True}, x=x, y=_axis("dd", _DD)),
            level("everything redrawn", found.dd_all, [6, 3]),
            level("nothing redrawn", found.dd_none, [2, 2]),
        ]
        return {**_PANEL, "data": {"values": values}, "layer": layers}

    placed = "layer redrawn" if found.study.width == 1 else f"first of the {found.study.width} layers redrawn"
    panels = [
        panel({len(row.layers): row for row in found.prefixes}, "bottom layers redrawn"),
        panel({row.layers[0]: row for row in found.placements}, placed),
    ]
    return {"hconcat": panels, "resolve": {"scale": {"y": "shared"}}}


def _amplification(found: Difficulty) -> Chart:
    values = [
        {"noisy": each.layer, "layer": layer, "change": change, "relative": relative}
        for each in found.amplification
        for layer, (change, relative) in enumerate(zip(each.change, each.relative, strict=True), each.layer)
    ]
    legend = {"title": "noise in layer", "symbolLimit": 0, "columns": len(found.amplification) // 20 + 1}
    colour = {"field": "noisy", "type": "ordinal", "scale": {"scheme": "viridis"}, "legend": legend}
    x = _layer_axis("layer", "output of layer")
    panels = [
        {
            **_PANEL,
            "transform": [{"filter": {"field": field, "gt": 0}}],  # One zero would blank a logarithmic axis.
            "mark": {"type": "line", "point": True},
            "encoding": {"x": x, "y": _axis(field, title, type="log"), "color": colour},
        }
        for field, title in (("change", "Frobenius norm of the change"), ("relative", "change over the output's norm"))
    ]
    return {"data": {"values": values}, "hconcat": panels}


def _scatter(found: Correlation) -> Chart:
    values = []
    for point in found.points:
        name, *others = point.defenses
        values.append({"dd": point.dd, "adr": point.adr, "name": one_line(name) + f" (+{len(others)})" * bool(others)})
    figures = found.reason or f"Pearson {found.pearson:.2f}, Spearman {found.spearman:.2f}"
    names = {"type": "text", "align": "left", "dx": 6, "dy": -6, "fontSize": 10}
    panel = {
        "title": {"text": one_line(f"{found.attack}, profile {found.profile}: {figures}"), "fontWeight": "normal"},
        "width": 520,
        "height": 340,
        "encoding": {"x": _axis("dd", _DD), "y": {**_axis("adr", "ADR"), "axis": {"format": "~%"}}},
        "layer": [
            {"mark": {"type": "circle", "size": 70, "opacity": 1, "color": _COLOURS["mean over seeds"]}},
            {"mark": names, "encoding": {"text": {"field": "name"}}},
        ],
    }
    return {"data": {"values": values}, "hconcat": [panel]}  # As a panel, it keeps its own title under the model's.


def _axis(field: str, title: str, **scale: Any) -> Chart:
    padded = {"zero": False, "nice": False, "padding": 14, **scale}
    return {"field": field, "type": "quantitative", "title": title, "scale": padded}


def _layer_axis(field: str, title: str) -> Chart:
    return {**_axis(field, title), "axis": {"tickMinStep": 1, "format": "d"}}
