"""Builds a leaderboard's charts as Vega-Lite specifications. page.js adds the colours of the theme.

Plugins' names enter only as data, never as part of an expression, so that they can't run as code.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from bench.metrics.comparison import LOWER_REFERENCE
from bench.ranking.board import Board, GameTable, Result, Row
from bench.records.schema import CUSTOMIZE
from bench.records.tracks import BROKEN
from bench.report import formats
from bench.report.leaderboard import wording
from bench.report.leaderboard.links import record_anchor

Chart = dict[str, Any]
FEWEST_DEPTHS = 3
GREY = "#8C8C8C"

# Okabe and Ito's palette, without its black and yellow, which vanish on one of the two backgrounds.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", GREY]
_SHAPES = ["circle", "square", "triangle-up", "diamond", "cross", "triangle-down"]
_WRAPPED = r"split(replace(datum.label, regexp('(?=.{21})(.{5,19}[:,=+ ]|.{20})', 'g'), '$1\n'), '\n')"
"""An expression that wraps a long label, since a label that is cut short may look like another."""
_SHARE = {"type": "quantitative", "axis": {"format": ".0%"}, "title": "recovered"}
_HALF = {"mark": {"type": "rule", "strokeDash": [4, 4], "color": GREY}, "encoding": {"y": {"datum": BROKEN}}}


def heat_map(board: Board) -> Chart:
    """Chart the share that each attack recovers from each defense, at the budget where it recovers most."""
    names = [row.defense for row in board.rows]
    values = [
        {
            "defense": row.defense,
            "attack": result.attack,
            "share": None if result.status != "ok" else result.figure,
            "text": f"{result.figure:z.0%}" if _shown(result) else wording.outcome(result),
            "recovered": wording.figure(result) if _shown(result) else result.reason or "-",
            "budget": formats.budget(result.budget),
            "anchor": record_anchor(result),
        }
        for row in board.rows
        for result in wording.best_by_attack(row).values()
    ]
    axes = {
        "x": _names("attack", board.attacks) | {"axis": {"orient": "top", "labelAngle": -40, "title": None}},
        "y": _names("defense", names) | {"axis": {"title": None, "labelExpr": _WRAPPED}},
        "tooltip": tooltip("defense", "attack", "recovered", "budget"),
    }
    scale = {"scheme": "cividis", "domain": [0, 1], "clamp": True}
    legend = {"format": ".0%", "title": wording.figure_name(board)}
    scored, text = [{"filter": "datum.share != null"}], {"text": {"field": "text"}}
    ink = {"condition": {"test": "datum.share > 0.55", "value": "black"}, "value": "white"}
    layers = [
        {"mark": {"type": "rect", "color": GREY, "opacity": 0.15, "cursor": "pointer"}},
        {
            "transform": scored,
            "mark": {"type": "rect", "cursor": "pointer"},
            "encoding": {"color": {"field": "share", "type": "quantitative", "scale": scale, "legend": legend}},
        },
        {"transform": scored, "mark": {"type": "text", "cursor": "pointer"}, "encoding": {**text, "color": ink}},
        {"transform": [{"filter": "datum.share == null"}], "mark": "text", "encoding": text},
    ]
    least = 150 + 32 * len(board.attacks)
    return {
        "data": {"values": values},
        "height": 36 * len(board.rows),
        "encoding": axes,
        "layer": layers,
        "usermeta": {"least": least},
    }


def against_size(board: Board) -> Chart:
    """Chart the share recovered from each defense against its share of secured parameters."""
    values = [
        {**_worst_case(row.defense, best), "size": 100 * size, "secured": f"{size:.2%}"}
        for row in board.rows
        if (best := wording.shown_result(row)) and (size := row.price.get("secured_fraction")) is not None
    ]
    x = {
        "field": "size",
        "type": "quantitative",
        "title": "parameters secured, %",
        "scale": {"type": "symlog", "domainMin": 0, "padding": 12},
        "axis": {"values": [0, 1, 3, 10, 30, 100]},
    }
    return _with_intervals(values, x, "secured")


def bottom_rows(board: Board) -> list[Row]:
    """Return the rows that only secure the first N layers, or none unless there are enough and each N differs."""
    rows = [
        row
        for row in board.rows
        if row.strongest and not row.reference and not row.records[0].defense.releases
        if row.secured_layers and row.secured_layers == list(range(len(row.secured_layers)))
    ]
    return rows if len(rows) == len({len(row.secured_layers) for row in rows}) >= FEWEST_DEPTHS else []


def against_depth(board: Board) -> Chart:
    """Chart the share that each attack recovers against the number of secured bottom layers."""
    values = [
        {**_worst_case(row.defense, result), "layers": len(row.secured_layers), "MB": row.price["secured_megabytes"]}
        for row in bottom_rows(board)
        for result in wording.best_by_attack(row).values()
        if _shown(result)
    ]

    def axis(field: str, title: str, **looks: str) -> Chart:
        ticks = sorted({value[field] for value in values})
        scale = {"type": "log", "domain": [ticks[0] / 1.2, ticks[-1] * 1.2], "nice": False}
        return {
            "field": field,
            "type": "quantitative",
            "title": title,
            "scale": scale,
            "axis": {"values": ticks, **looks},
        }

    x, named = axis("layers", "secured bottom layers"), {"field": "attack", "type": "nominal", "title": None}
    place = {"x": x, "y": {"field": "share", **_SHARE}, "color": {**named, "scale": {"range": _COLOURS}}}
    bars = {**place, "y": {"field": "low", **_SHARE}, "y2": {"field": "high"}}
    points = {**place, "tooltip": tooltip("defense", "attack", "recovered")}
    plot = _plot(values, {"mark": {"type": "line", "aria": False}, "encoding": place}, points)
    shown = {"layer": [*plot["layer"], {"mark": {"type": "rule", "aria": False}, "encoding": bars}]}
    sizes = {"x": axis("MB", "enclave, MB", orient="top", format=",.0f")}
    above = {"mark": {"type": "point", "opacity": 0, "aria": False}, "encoding": sizes}
    return {**plot, "layer": [shown, above], "resolve": {"scale": {"x": "independent"}}}


def customisations(board: Board, tables: Sequence[GameTable]) -> dict[str, dict[str, float]]:
    """Return the scores after a customer's fine-tuning on the board's model, by table title and defense.

    It takes the table that has the most defenses, and the others with the same profile and defenses.
    """
    known = {row.defense for row in board.rows}

    def scores(table: GameTable) -> dict[str, float]:
        found = {row.defense: row.metrics.get("after") for row in table.rows if row.defense in known}
        return {defense: after for defense, after in found.items() if after is not None}

    own = [t for t in tables if (t.game, t.model_digest, t.dtype) == (CUSTOMIZE, board.model_digest, board.dtype)]
    if not any(map(scores, own)):
        return {}
    fullest = max(own, key=lambda table: (len(scores(table)), table.profile == board.profile))
    like = (t for t in own if t.profile == fullest.profile and scores(t).keys() == scores(fullest).keys())
    return {f"{table.attack} under {table.profile}": scores(table) for table in like}


def against_customisation(board: Board, scores: Mapping[str, Mapping[str, float]]) -> Chart:
    """Chart the share recovered against the score after a customer's fine-tuning, as in SOLID's Figure 6."""
    shared = list(scores.values())
    after = {defense: fmean(table[defense] for table in shared) for defense in shared[0]}
    values = [
        {**_worst_case(row.defense, best), "after": score, "customised": f"{score:.1%}"}
        for row in board.rows
        if (best := wording.shown_result(row)) and (score := after.get(row.defense)) is not None
    ]
    x = {**_SHARE, "field": "after", "title": "score after fine-tuning", "scale": {"zero": False, "padding": 12}}
    return _with_intervals(values, x, "customised")


def _worst_case(defense: str, best: Result) -> dict[str, Any]:
    low, high = best.figure_interval or (None, None)
    figures = {"share": best.figure, "low": low, "high": high, "recovered": wording.figure(best)}
    return {"defense": defense, "attack": best.attack, "anchor": record_anchor(best), **figures}


def _with_intervals(values: list[dict[str, Any]], x: Chart, detail: str) -> Chart:
    style = styles([value["defense"] for value in values])
    bars = {"x": x, "y": {"field": "low", **_SHARE}, "y2": {"field": "high"}, "color": style["color"]}
    points: Chart = {"x": x, "y": {"field": "share", **_SHARE}, "color": style["color"], "shape": style["shape"]}
    points["tooltip"] = tooltip("defense", "attack", "recovered", detail)
    # A screen reader would give a bar's lower end as the share recovered.
    return _plot(values, {"mark": {"type": "rule", "strokeWidth": 2, "aria": False}, "encoding": bars}, points)


def _plot(values: list[dict[str, Any]], beneath: Chart, points: dict[str, Any]) -> Chart:
    marks = {"mark": {"type": "point", "filled": True, "size": 120, "opacity": 1, "cursor": "pointer"}}
    layers = [{**_HALF, "data": {"values": [{}]}}, beneath, {**marks, "encoding": points}]
    return {"data": {"values": values}, "height": 300, "layer": layers}


def _shown(result: Result) -> bool:
    return result.status == "ok" and result.figure is not None


def _names(field: str, order: list[str]) -> dict[str, Any]:
    return {"field": field, "type": "nominal", "scale": {"domain": order, "paddingInner": 0.06}}


def tooltip(*fields: str) -> list[dict[str, str]]:
    return [{"field": field, "type": "nominal"} for field in fields]


def styles(defenses: list[str]) -> dict[str, Chart]:
    """Give each defense a colour and a shape, so that none relies on colour alone. The floor has the text's colour."""
    others = [defense for defense in defenses if defense != LOWER_REFERENCE]

    def channel(choices: list[str], floor: str) -> Chart:
        own = [choices[others.index(name) % len(choices)] if name in others else floor for name in defenses]
        legend = {"title": None, "labelExpr": _WRAPPED, "symbolOpacity": 1, "symbolLimit": 0}
        return {"field": "defense", "type": "nominal", "scale": {"domain": defenses, "range": own}, "legend": legend}

    return {"color": channel(_COLOURS, "currentColor"), "shape": channel(_SHAPES, "circle")}
