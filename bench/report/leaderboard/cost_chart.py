"""Builds the picture that every report leads with: the share copied against the attacker's FLOPs, on a log axis."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from bench.api.amounts import H100_FLOPS
from bench.metrics.comparison import LOWER_REFERENCE, UPPER_REFERENCE
from bench.ranking.board import Row
from bench.ranking.threat import Threat
from bench.records.tracks import BROKEN
from bench.report import formats
from bench.report.leaderboard import links, wording
from bench.report.leaderboard.charts import GREY, Chart, styles, tooltip

HEIGHT = 320
_WIDTHS = (270, 620, 920)
"""The least widths of the plot in pixels on a phone, a tablet and a desk. The labels are placed for each."""
_LETTER, _LINE = 7.4, 13
"""The room that a label takes, in pixels: the width of a letter, and the height of a line."""
_PLACES = (("left", 8, 0), ("left", 2, -12), ("right", -2, -12), ("right", -8, 0), ("left", 4, 13), ("right", -4, 13))
"""Where a label may go, in order of preference: its alignment, and its offset from its point in pixels."""
_TIMES = (1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1, 10, 60, 600, 3600, 36_000, 360_000)

Datum = dict[str, Any]


def cost_chart(rows: Sequence[Row], floor: Row | None, threat: Threat, copied: str) -> Chart | None:
    """Chart each row's curve and the floor's, or return None if no run has a figure.

    A line rises only at a finished run, and never goes past the most that was spent. A log axis has no zero, so runs
    that cost nothing get a shaded column on the left.
    """
    defended = [row for row in rows if row is not floor and row.defense != UPPER_REFERENCE]
    drawn = [row for row in [*filter(None, [floor]), *defended] or rows if row.curve]
    if not drawn:
        return None
    costs = [flops for row in drawn for flops in (*(point.flops for point in row.curve), _end(row))]
    powers = [math.log10(flops) for flops in costs if flops] or [12]
    first, last = math.floor(min(powers)), max(powers)
    last += max(0.17 * (last - first), 0.4)  # This leaves room for names beside the last points.
    column = (last - first) / 8 if 0 in costs else 0
    free, span = first - 1.25 * column, (first - 1.75 * column, last)

    lines = [_line(row, 10**free) for row in drawn]
    points = [point for line in lines for point in line]
    shares = [point["share"] for point in points]
    heights = (min(0, *shares) - 0.05, max(1, *shares) + 0.07)
    labels = _labels(lines, span, heights)

    scale = {"type": "log", "domain": [10.0**end for end in span], "nice": False}
    x = {"field": "x", "type": "quantitative", "scale": scale}
    y = {"field": "share", "type": "quantitative", "scale": {"domain": heights, "nice": False, "zero": False}}
    ticks = {10.0**power: f"1e{power}" for power in range(first, math.floor(last) + 1)} | (
        {10**free: "0"} if column else {}
    )
    times = {H100_FLOPS * s: formats.duration(s) for s in _TIMES if first <= math.log10(H100_FLOPS * s) <= last}
    share_axis = {"format": ".0%", "values": [0, 0.25, 0.5, 0.75, 1], "title": f"share of {copied} copied"}
    place = {"x": {**x, "axis": _axis(ticks, "what the customer spends, in FLOPs")}, "y": {**y, "axis": share_axis}}
    style = styles([row.defense for row in drawn])
    # page.js sets the two signals.
    shown = "(!focus || datum.defense == focus) && (enclave == null || datum.floor || !(datum.megabytes > enclave))"
    own = {**place, "color": style["color"], "opacity": {"condition": {"test": shown, "value": 1}, "value": 0.15}}

    layers = _guides(place, span, first - 0.75 * column if column else None, threat)
    thick = {"condition": {"test": "datum.floor", "value": 5}, "value": 1.8}
    layers += [
        {
            "mark": {"type": "line", "interpolate": "step-after", "aria": False},
            "encoding": {**own, "strokeWidth": thick},
        },
        {
            "transform": [{"filter": "datum.run"}],
            "mark": {"type": "point", "filled": True, "size": 80, "cursor": "pointer"},
            "encoding": {
                **own,
                "shape": style["shape"],
                "description": {"field": "description"},
                "tooltip": tooltip("defense", "attack", "recovered", "spent"),
            },
        },
        {
            "data": {"values": labels},
            "transform": [{"filter": "datum.least <= width && width < datum.most"}],
            "mark": {"type": "text", "fontSize": 12, "fontWeight": 600, "aria": False}
            | {name: {"expr": f"datum.{name}"} for name in ("align", "dx", "dy")},
            "encoding": {**own, "text": {"field": "defense"}},
        },
    ]
    above = {**x, "axis": _axis(times, "the same, as one H100's arithmetic") | {"orient": "top", "grid": False}}
    clock = {"mark": {"type": "point", "opacity": 0, "aria": False, "size": 0}, "encoding": {"x": above}}
    return {
        "data": {"values": points},
        "params": [{"name": "focus", "value": None}, {"name": "enclave", "value": None}],
        "height": HEIGHT,
        "layer": [{"layer": layers}, clock],
        "resolve": {"scale": {"x": "independent"}},
    }


def _end(row: Row) -> float:
    """Return the FLOPs at which a row's line ends. One that has not fallen stays level up to its largest run."""
    tip = row.curve[-1]
    return max(tip.flops, row.spent.flops) if row.spent and tip.figure < BROKEN else tip.flops


def _line(row: Row, free: float) -> list[Datum]:
    """Return a datum for each run on a row's curve, and one for the line's end. A free run is placed at `free`."""
    found: list[Datum] = []
    for point in row.curve:
        texts = {
            "defense": row.defense,
            "attack": point.attack + wording.whose(row, point.result),
            "recovered": formats.with_interval(point.figure, point.interval),
            "spent": wording.spending(point),
        }
        found.append(
            {
                **texts,
                "description": "{defense}: {recovered} by {attack}, for {spent}".format(**texts),
                "x": point.flops or free,
                "share": point.figure,
                "run": True,
                "floor": row.defense == LOWER_REFERENCE,
                "megabytes": row.price.get("secured_megabytes"),
                "anchor": links.record_anchor(point.result),
            }
        )
    return [*found, {**found[-1], "x": _end(row), "run": False}] if _end(row) > row.curve[-1].flops else found


def _axis(ticks: dict[float, str], title: str) -> Chart:
    """Return an axis with these labels. They enter an expression, so they must never hold a plugin's text."""
    values = sorted(ticks)
    labels = " : ".join(f"datum.value < {1.001 * value!r} ? '{ticks[value]}'" for value in values)
    return {
        "values": values,
        "labelExpr": f"{labels} : ''" if ticks else "''",
        "title": title,
        "labelOverlap": "greedy",
    }


def _guides(place: Chart, span: tuple[float, float], free_until: float | None, threat: Threat) -> list[Chart]:
    """Return the layers beneath the lines: the column of free runs, the half, and the threat if the axis reaches it."""

    def layer(datum: Datum, mark: Chart, **channels: Chart) -> Chart:
        return {"data": {"values": [datum]}, "mark": {"color": GREY, "aria": False, **mark}, "encoding": channels}

    dashed, note = {"type": "rule", "strokeDash": [5, 4], "strokeWidth": 1.5}, {"type": "text", "fontSize": 12}
    half, end = {"share": BROKEN, "x": 10.0 ** span[1]}, {"x": threat.flops}
    layers = [
        layer(half, dashed, y=place["y"]),
        layer(half, {**note, "text": "half", "align": "right", "dx": -2, "dy": -8}, **place),
    ]
    if free_until is not None:
        column = {"x": 10 ** span[0], "to": 10**free_until}
        layers.insert(0, layer(column, {"type": "rect", "opacity": 0.15}, x=place["x"], x2={"field": "to"}))
    if 10 ** span[0] < threat.flops <= 10 ** span[1]:
        words = {**note, "text": "threat", "align": "right", "dx": -3, "y": 8}
        layers += [layer(end, dashed, x=place["x"]), layer(end, words, x=place["x"])]
    return layers


def _labels(lines: Sequence[list[Datum]], span: tuple[float, float], heights: tuple[float, float]) -> list[Datum]:
    """Name each line where it passes the half, or else at its end. A name that would cover something is left out."""
    labels = []
    for width, most in pairwise([*_WIDTHS, 10_000]):

        def pixel(point: Datum, width: int = width) -> tuple[float, float]:
            across = (math.log10(point["x"]) - span[0]) / (span[1] - span[0])
            return width * across, HEIGHT * (heights[1] - point["share"]) / (heights[1] - heights[0])

        half = pixel({"x": 1, "share": BROKEN})[1]
        taken = [_Box(0, width, half, half), _Box(width - 30, width, half - _LINE, half)]
        taken += [_Box(x - 4, x + 4, y - 4, y + 4) for line in lines for x, y in map(pixel, line)]
        for (x, y), (to_x, to_y) in (step for line in lines for step in pairwise(map(pixel, line))):
            taken += [_Box(x, to_x, y, y), _Box(to_x, to_x, to_y, y)]
        for line in lines:
            end = next((point for point in line if point["share"] >= BROKEN), line[-1])
            (x, y), length = pixel(end), _LETTER * len(end["defense"])
            for align, dx, dy in _PLACES:
                left = x + dx - length * (align == "right")
                box = _Box(left, left + length, y + dy - _LINE / 2, y + dy + _LINE / 2)
                if 0 <= left <= width - length and not any(map(box.overlaps, taken)):
                    taken.append(box)
                    labels.append({**end, "align": align, "dx": dx, "dy": dy, "least": width, "most": most})
                    break
    return labels


class _Box(NamedTuple):
    left: float
    right: float
    top: float
    bottom: float

    def overlaps(self, other: "_Box") -> bool:
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )
