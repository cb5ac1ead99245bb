"""Renders a leaderboard for the terminal and as Markdown, LaTeX and CSV, escaping plugins' text for each."""

import re
from collections.abc import Iterator, Sequence

from rich.console import Console

from bench.ranking.board import Board, GameTable, Leaderboard
from bench.report import formats
from bench.report.formats import one_line
from bench.report.leaderboard import text_tables, wording
from bench.report.leaderboard.text_tables import TextTable
from bench.report.leaderboard.victims import VictimCosts, victims_of

_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # They would be read as options of the line break before them.
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "µ": r"\textmu{}",
    }
)


def print_leaderboard(found: Leaderboard, out: Console) -> None:
    for victim in victims_of(found):
        print_table(text_tables.victims_costs(victim), out)
        out.print(*map(one_line, _about(victim)), "", sep="\n")
    if found.boards:
        out.print(_about_costs(found))
    for board in found.boards:
        out.print("", *map(one_line, [wording.setting(board), *wording.answer(board)]), "", sep="\n")
        print_tables(board, text_tables.everything(board), out)
        out.print(*map(one_line, board.notes), sep="\n")
    if found.boards:
        out.print("", wording.READING, wording.ARITHMETIC, sep="\n")
    print_games(found.games, out)


def print_tables(board: Board, chosen: Sequence[TextTable], out: Console) -> None:
    """Print a board's tables. Its doubts are printed as lines instead, so that their commands can be copied."""
    doubts = text_tables.doubts(board)
    for table in (table for table in chosen if table.rows):
        if table != doubts:
            print_table(table, out)
            continue
        for row in board.rows:
            for doubt in row.doubts:
                out.print(wording.doubt(row.defense, doubt), soft_wrap=True)
        out.print()


def print_games(tables: Sequence[GameTable], out: Console) -> None:
    for table in tables:
        print_table(text_tables.game(table), out)
        out.print(one_line(wording.game_finding(table)))
    if tables:
        out.print(wording.GAMES)


def print_table(table: TextTable, out: Console) -> None:
    printed = formats.table(*map(one_line, table.headers), title=one_line(table.title), left=table.left)
    for row in table.rows:
        printed.add_row(*map(one_line, row))
    out.print(printed)


def as_markdown(found: Leaderboard, folded: bool = True) -> str:
    """Render the leaderboard as Markdown. `folded` puts tables in `<details>`, which needs a viewer with HTML."""

    def fold(title: str, parts: list[str]) -> list[str]:
        return [f"<details><summary>{title}</summary>", *parts, "</details>"] if folded else parts

    blocks = ["# Leaderboard"]
    for victim in victims_of(found):
        blocks += [f"## {markdown_text(victim.label)}", markdown_text(" ".join(_about(victim)))]
        blocks.append(markdown_table(text_tables.victims_costs(victim)))
        blocks += fold("Curves", [_markdown_section(text_tables.curves(victim))])
    if found.boards:
        blocks += [_about_costs(found), "## Every model", markdown_table(text_tables.overview(found.overview))]
    blocks += [wording.READING, wording.ARITHMETIC, f"Threat model: {wording.THREAT_MODEL}"]
    for board in found.boards:
        blocks += [f"## {markdown_text(wording.setting(board))}", *map(markdown_text, wording.answer(board))]
        tables = [*map(_markdown_section, _with_ratios(board))]
        tables.append("\n".join(f"- {markdown_text(note)}" for note in board.notes))
        blocks += fold("Tables", tables)
    if found.games:
        blocks += ["## Privacy and customisation", markdown_text(wording.privacy_answer(found.games)), wording.GAMES]
        blocks += [_markdown_section(text_tables.game(table), wording.game_finding(table)) for table in found.games]
    return "\n\n".join(blocks) + "\n"


def _about(victim: VictimCosts) -> list[str]:
    return [wording.headline(victim), *wording.cost_of_a_copy(victim), wording.about_victim(victim)]


def _about_costs(found: Leaderboard) -> str:
    return f"{wording.assumed_threat(found.threat)} {wording.COSTS}"


def _markdown_section(table: TextTable, *sentences: str) -> str:
    return "\n\n".join([f"### {markdown_text(table.title)}", *map(markdown_text, sentences), markdown_table(table)])


def markdown_table(table: TextTable) -> str:
    rule = ["---" if column < table.left else "---:" for column in range(len(table.headers))]
    header, *rows = (map(markdown_text, row) for row in [table.headers, *table.rows])
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def markdown_text(text: str) -> str:
    """Escape text so that Markdown shows it literally."""
    return re.sub(r"[\\`*_<>|&~$#!@]|(?<=\])[(\[]|:(?=//)", r"\\\g<0>", one_line(text))


def as_latex(found: Leaderboard) -> str:
    blocks = [r"% Needs \usepackage{booktabs,adjustbox}."]
    for victim in victims_of(found):
        about = [*_about(victim), _about_costs(found), wording.ARITHMETIC]
        blocks.append("\n".join(_latex_table(text_tables.victims_costs(victim), about)))
        blocks.append("\n".join(_latex_table(text_tables.curves(victim), ["Each row is a finished run."])))
    for board in found.boards:
        about = [f"{wording.setting(board)}.", *wording.answer(board), *board.notes]
        blocks += ["\n".join(_latex_table(table, about)) for table in _with_ratios(board)]
    for game in found.games:
        blocks.append("\n".join(_latex_table(text_tables.game(game), [wording.game_finding(game), game.summary])))
    return "\n\n".join(blocks) + "\n"


def _latex_table(table: TextTable, about: list[str]) -> Iterator[str]:
    def line(cells: list[str]) -> str:
        return " & ".join(one_line(cell).translate(_LATEX) for cell in cells) + r" \\"

    caption = " ".join([f"{table.title}:", *about])
    yield from (r"\begin{table}", r"\centering", rf"\caption{{{one_line(caption).translate(_LATEX)}}}")
    yield r"\begin{adjustbox}{max width=\linewidth}"
    yield rf"\begin{{tabular}}{{{'l' * table.left}{'r' * (len(table.headers) - table.left)}}}"
    yield from (r"\toprule", line(table.headers), r"\midrule", *map(line, table.rows), r"\bottomrule")
    yield from (r"\end{tabular}", r"\end{adjustbox}", r"\end{table}")


def _with_ratios(board: Board) -> list[TextTable]:
    return [table for table in [*text_tables.everything(board), text_tables.ratios(board, None)] if table.rows]


def as_csv(found: Leaderboard) -> str:
    import pandas as pd

    frames = [frame for frame in (found.to_frame(), found.to_frame("game")) if len(frame)]
    frame = pd.concat(frames or [pd.DataFrame()])
    for name in frame.select_dtypes("string"):
        frame[name] = frame[name].map(_escape_formula, na_action="ignore")
    return str(frame.to_csv(index=False, lineterminator="\n"))


def _escape_formula(text: str) -> str:
    """Escape a CSV cell so that a spreadsheet doesn't run it, or its part after a semicolon, as a formula."""
    return re.sub(r"(^|;)(?=[ \"]*[=+@-])", r"\1'", one_line(text))
