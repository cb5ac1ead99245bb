"""Builds a leaderboard's charts as Vega-Lite specifications. page.js adds the colours of the theme.

Plugins' names enter only as data, never as part of an expression, so that they can't run as code.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from bench.ranking.board import Board, GameTable, Result, Row
from bench.records.schema import CUSTOMIZE
from bench.records.tracks import BROKEN
from bench.report.leaderboard import wording

Chart = dict[str, Any]
FEWEST_DEPTHS = 3

# Okabe and Ito's palette, without its black and yellow, which vanish on one of the two backgrounds.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#8C8C8C"]
_SHAPES = ["circle", "square", "triangle-up", "diamond", "cross", "triangle-down"]
_DASHES = [[1, 0], [6, 3], [2, 2], [8, 3, 2, 3], [12, 4]]
_SHARE = {"type": "quantitative", "axis": {"format": ".0%"}, "title": "recovered"}
_HALF = {"mark": {"type": "rule", "strokeDash": [4, 4], "color": "#8C8C8C"}, "encoding": {"y": {"datum": BROKEN}}}


def anchor(result: Result) -> str:
    """Return the HTML id of a result's section on the page."""
    return f"cell-{''.join(filter(str.isalnum, result.ids[0]))}"


def card_anchor(defense: str) -> str:
    """Return the HTML id of a defense's card. It depends only on the name, so that links to it keep working."""
    return "defense-" + "".join(
        sign if (sign.isascii() and sign.isalnum()) or sign == "-" else f"_{ord(sign):x}_" for sign in defense
    )


def heat_map(board: Board) -> Chart:
    """Chart the share that each attack recovers from each defense."""
    # A defense's label shows its verdict only if this board's own figures support it.
    settled = {row.defense for row in board.rows if row.verdict != "open" and not row.broken_elsewhere}
    names = {row.defense: f"{row.verdict}: " * (row.defense in settled) + row.defense for row in board.rows}
    values = [
        {
            "defense": names[row.defense],
            "attack": result.attack,
            "share": None if result.status != "ok" else result.figure,
            "text": f"{result.figure:z.0%}" if _shown(result) else wording.outcome(result),
            "recovered": wording.figure(result) if _shown(result) else result.reason or "-",
            "anchor": anchor(result),
        }
        for row in board.rows
        for result in row.results
    ]
    axes = {
        "x": _names("attack", board.attacks) | {"axis": {"orient": "top", "labelAngle": -40, "title": None}},
        "y": _names("defense", list(names.values())) | {"axis": {"title": None}},
        "tooltip": _tooltip("defense", "attack", "recovered"),
    }
    scale = {"scheme": "cividis", "domain": [0, 1], "clamp": True}
    legend = {"format": ".0%", "title": wording.figure_name(board)}
    scored, text = [{"filter": "datum.share != null"}], {"text": {"field": "text"}}
    ink = {"condition": {"test": "datum.share > 0.55", "value": "black"}, "value": "white"}
    layers = [
        {"mark": {"type": "rect", "color": "#8C8C8C", "opacity": 0.15, "cursor": "pointer"}},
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
        {**_worst_case(row.defense, row.strongest), "size": 100 * size, "secured": f"{size:.2%}"}
        for row in board.rows
        if row.strongest and (size := row.price.get("secured_fraction")) is not None
    ]
    x = {
        "field": "size",
        "type": "quantitative",
        "title": "parameters secured, %",
        "scale": {"type": "symlog", "domainMin": 0, "padding": 12},
        "axis": {"values": [0, 1, 3, 10, 30, 100]},
    }
    return _with_intervals(board, values, x, "secured")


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
        for result in row.results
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
    points = {**place, "tooltip": _tooltip("defense", "attack", "recovered")}
    plot = _plot(values, {"mark": {"type": "line", "aria": False}, "encoding": place}, points)
    shown = {"layer": [*plot["layer"], {"mark": {"type": "rule", "aria": False}, "encoding": bars}]}
    sizes = {"x": axis("MB", "enclave, MB", orient="top", format=",.0f")}
    above = {"mark": {"type": "point", "opacity": 0, "aria": False}, "encoding": sizes}
    return {**plot, "layer": [shown, above], "resolve": {"scale": {"x": "independent"}}}


def against_cost(board: Board) -> Chart:
    """Chart the share that each defense's strongest attack recovers against the FLOPs spent so far."""
    values = [
        {
            "defense": row.defense,
            "attack": best.attack,
            "flops": point.flops,
            "spent": wording.cost_point(point),
            "share": point.recovered,
            "recovered": f"{point.recovered:z.1%}",
            "anchor": anchor(best),
        }
        for row in board.rows
        if (best := row.strongest)
        for point in best.curve
    ]
    x = {
        "field": "flops",
        "type": "quantitative",
        "title": "attacker's FLOPs",
        "axis": {"format": "~s", "tickCount": 5},
    }
    style = _style(board, values)
    place = {"x": x, "y": {"field": "share", **_SHARE}, "color": style["color"]}
    points = {**place, "shape": style["shape"], "tooltip": _tooltip("defense", "attack", "recovered", "spent")}
    return _plot(values, {"mark": "line", "encoding": {**place, "strokeDash": style["strokeDash"]}}, points)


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
        {**_worst_case(row.defense, row.strongest), "after": score, "customised": f"{score:.1%}"}
        for row in board.rows
        if row.strongest and (score := after.get(row.defense)) is not None
    ]
    x = {**_SHARE, "field": "after", "title": "score after fine-tuning", "scale": {"zero": False, "padding": 12}}
    return _with_intervals(board, values, x, "customised")


def _worst_case(defense: str, best: Result) -> dict[str, Any]:
    low, high = best.figure_interval or (None, None)
    figures = {"share": best.figure, "low": low, "high": high, "recovered": wording.figure(best)}
    return {"defense": defense, "attack": best.attack, "anchor": anchor(best), **figures}


def _with_intervals(board: Board, values: list[dict[str, Any]], x: Chart, detail: str) -> Chart:
    style = _style(board, values)
    bars = {"x": x, "y": {"field": "low", **_SHARE}, "y2": {"field": "high"}, "color": style["color"]}
    points: Chart = {"x": x, "y": {"field": "share", **_SHARE}, "color": style["color"], "shape": style["shape"]}
    points["tooltip"] = _tooltip("defense", "attack", "recovered", detail)
    # A screen reader would give a bar's lower end as the share recovered.
    return _plot(values, {"mark": {"type": "rule", "strokeWidth": 2, "aria": False}, "encoding": bars}, points)


def _plot(values: list[dict[str, Any]], beneath: Chart, points: dict[str, Any]) -> Chart:
    marks = {"mark": {"type": "point", "filled": True, "size": 120, "opacity": 1, "cursor": "pointer"}}
    layers = [{**_HALF, "data": {"values": [{}]}}, beneath, {**marks, "encoding": points}]
    return {
        "data": {"values": values},
        "height": 300,
        "layer": layers,
        "resolve": {"legend": {"strokeDash": "independent"}},
    }


def _shown(result: Result) -> bool:
    return result.status == "ok" and result.figure is not None


def _names(field: str, order: list[str]) -> dict[str, Any]:
    return {"field": field, "type": "nominal", "scale": {"domain": order, "paddingInner": 0.06}}


def _tooltip(*fields: str) -> list[dict[str, str]]:
    return [{"field": field, "type": "nominal"} for field in fields]


def _style(board: Board, values: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Give each defense the same colour, shape and dash in every chart, so that none relies on colour alone."""
    shown = {value["defense"] for value in values}
    places = {row.defense: place for place, row in enumerate(board.rows) if row.defense in shown}

    def channel(choices: list[Any]) -> dict[str, Any]:
        scale = {"domain": list(places), "range": [choices[place % len(choices)] for place in places.values()]}
        return {"field": "defense", "type": "nominal", "scale": scale, "title": None}

    return {"color": channel(_COLOURS), "shape": channel(_SHAPES), "strokeDash": channel(_DASHES) | {"legend": None}}
