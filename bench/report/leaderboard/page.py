"""Renders a leaderboard with its charts, as one HTML file that needs no network, or as one SVG picture."""

import re
from base64 import b64encode
from collections.abc import Iterator
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from bench.common.errors import InputError
from bench.metrics.warnings import MEANINGS
from bench.ranking.board import Leaderboard, Result
from bench.records.built_in import built_in
from bench.records.tracks import TRACKS
from bench.report import formats
from bench.report.leaderboard import charts, links, text_tables, wording
from bench.report.leaderboard.cost_chart import cost_chart
from bench.report.leaderboard.victims import VictimCosts, victims_of
from bench.report.record import facts, older_versions, score_rows

PICTURE_WIDTH = 700


def template(name: str) -> Template:
    loader = PackageLoader(__package__, "assets")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.globals.update(charts=charts, formats=formats, links=links, text_tables=text_tables, wording=wording)
    templates.globals.update(tracks=TRACKS, cost_chart=cost_chart, chart_of=chart_of, picture=_picture, pieces=_pieces)
    return templates.get_template(name)


def as_html(found: Leaderboard, scripts: bool = True) -> str:
    """Render the leaderboard as an HTML page. Without `scripts`, the charts are pictures and there are no filters."""
    victims = victims_of(found)
    own = {result.ids[0] for board in found.boards for row in board.rows for result in row.results}
    borrowed = {result.ids[0]: result for result in _cited(found, victims) if result.ids[0] not in own}
    records = [*found.records, *(record for result in borrowed.values() for record in result.records)]
    return template("page.html").render(
        **dict(found),
        victims=victims,
        borrowed=list(borrowed.values()),
        attacks=dict(sorted({record.attack.name: record.attack.summary for record in records}.items())),
        built_in_defenses=built_in("defenses"),
        built_in_attacks=built_in("attacks"),
        vega=_vega() if scripts else None,
        facts=facts,
        older_versions=older_versions,
        score_rows=score_rows,
        meanings=MEANINGS,
    )


def _cited(found: Leaderboard, victims: list[VictimCosts]) -> Iterator[Result]:
    """Yield each result that the page links to, which may be a published one that is in none of its tables."""
    floors = (victim.floor for victim in victims)
    for row in [*(row for board in found.boards for row in board.rows), *filter(None, floors)]:
        yield from (run.result for run in [*row.curve, row.cost] if run)
        yield from filter(None, [row.strongest, row.worst_case])


def _pieces(name: str) -> list[str]:
    """Split a name at the places where a line may break inside it."""
    return re.findall(r"[^:,/+ ]+[:,/+ ]*|[:,/+ ]+", name)


def chart_of(victim: VictimCosts) -> charts.Chart | None:
    return cost_chart(victim.rows, victim.floor, victim.boards[0].threat, TRACKS[victim.track].copied)


def as_svg(found: Leaderboard) -> str:
    """Render the picture of costs as SVG, for the first victim that has one."""
    if picture := next(filter(None, map(victims_svg, victims_of(found))), None):
        return picture
    raise InputError("A picture needs a finished attack that copies the model. Choose another format.")


def victims_svg(victim: VictimCosts) -> str | None:
    """Render a victim's picture of costs as SVG with a title, or return None if no run has a figure."""
    if not (chart := chart_of(victim)):
        return None
    title = formats.one_line(f"What a copy costs: {victim.label}")
    lines = ["Each point is a finished attack. The thick line is the cost with every weight secured."]
    lines += map(formats.one_line, wording.caveat(victim.boards[0]))
    return _render_svg({**chart, "title": {"text": title, "subtitle": lines, "anchor": "start"}}, PICTURE_WIDTH) + "\n"


def as_picture_page(victim: VictimCosts) -> str:
    """Render a page that holds only a victim's picture of costs, and the sentences that go with it."""
    return template("picture.html").render(victim=victim)


def _render_svg(chart: charts.Chart, width: int) -> str:
    """Render a chart as SVG on a white background."""
    import vl_convert

    labels = {"labelFontSize": 12, "labelLimit": 0}
    legend = {**labels, "orient": "bottom", "columns": max(width // 160, 2), "columnPadding": 28}
    looks = {
        "view": {"stroke": None},
        "axis": {**labels, "gridColor": "#eee"},
        "legend": legend,
        "text": {"fontSize": 13},
    }
    return vl_convert.vegalite_to_svg({**chart, "width": width, "padding": 12, "config": looks})


def _picture(chart: charts.Chart, width: int) -> str:
    return f"data:image/svg+xml;base64,{b64encode(_render_svg(chart, width).encode()).decode()}"


@cache
def _vega() -> str:
    import vl_convert

    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;").replace("</script", r"<\/script")
