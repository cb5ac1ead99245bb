"""Charts drawn ahead of time, for a README, a slide, or a page that runs no script."""

from bench.errors import InputError
from bench.ranking.board import Leaderboard
from bench.report.formats import one_line
from bench.report.leaderboard import charts, wording

COLUMN_WIDTH = 76


def as_svg(found: Leaderboard) -> str:
    """The heat map of the fullest board."""
    if not found.boards:
        raise InputError("A picture needs results of an attack that copies the model. Choose another format.")
    board = found.boards[0]
    title = {
        "text": "Share of the model's skill that each attack recovers",
        "subtitle": one_line(wording.setting(board)),
        "anchor": "start",
    }
    return drawn({**charts.heat_map(board), "title": title}, COLUMN_WIDTH * len(board.attacks)) + "\n"


def drawn(chart: charts.Chart, width: int) -> str:
    """As SVG, on white."""
    import vl_convert

    legend = {"orient": "bottom", "columns": 3}
    looks = {"view": {"stroke": None}, "axis": {"labelFontSize": 12}, "legend": legend, "text": {"fontSize": 13}}
    return vl_convert.vegalite_to_svg({**chart, "width": width, "padding": 12, "config": looks})
