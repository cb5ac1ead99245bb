"""Writes the pages that follow from the code and from the published records. `make generated` runs it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.main import get_command

import bench
from bench.cli.main import app
from bench.report.leaderboard import sheets, wording
from bench.report.leaderboard.documents import markdown_table, markdown_text
from bench.runner.specs import format_value
from bench.workflows.catalogue import KINDS, built_in

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- `make generated` writes this page. Don't edit it. -->"
PUBLISHED = {"README.md": "markdown", "index.html": "static", "heat-map.svg": "svg"}


def table(headers: list[str], rows: list[list[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(text.replace("|", r"\|") for text in line) + " |" for line in lines)


def code(value: Any) -> str:
    return "" if value is None or value == [] else f"`{format_value(value)}`"


def commands() -> Iterator[str]:
    yield from (
        NOTICE,
        "# Commands",
        "[Running](configs.md) explains profiles, configs and exit statuses.",
    )
    group: Any = get_command(app)
    first: dict[str, str] = {}
    for name, command in group.commands.items():
        yield from (f"## `bench {name}`", command.help)
        hints = get_type_hints(command.callback)
        flags = table(["", "default", "meaning"], [flag(param, hints[param.name]) for param in command.params])
        yield flags if first.setdefault(flags, name) == name else f"It takes the flags of `bench {first[flags]}`."


def flag(param: Any, hint: Any) -> list[str]:
    names = [param.name.upper()] if param.param_type_name == "argument" else [*param.opts, *param.secondary_opts]
    choices = [value for kind in (hint, *get_args(hint)) if get_origin(kind) is Literal for value in get_args(kind)]
    meaning = [param.help or "", f"One of {', '.join(map(code, choices))}." if choices else ""]
    default = str(param.default) if isinstance(param.default, Path) else param.default
    return [", ".join(f"`{name}`" for name in names), code(default or None), " ".join(meaning).strip()]


def plugins() -> Iterator[str]:
    yield from (NOTICE, "# Plugin reference")
    yield "Set a parameter as in `--attack sem:lr=1e-3`. A [profile](configs.md#profiles) may have other defaults."
    found = json.loads(built_in())
    for kind in KINDS:
        yield f"## {kind.capitalize()}"
        for plugin in found[kind]:
            yield from (f"### `{plugin['name']}`, version {plugin['version']}", plugin["description"])
            if rows := [[f"`{name}`", code(p["default"]), p["description"]] for name, p in plugin["params"].items()]:
                yield table(["parameter", "default", "meaning"], rows)


def pages() -> dict[str, str]:
    found = bench.leaderboard(ROOT / "leaderboards")
    board = found.boards[0]
    ranking = f"\n{markdown_text(wording.setting(board))}:\n\n{markdown_table(sheets.ranking(board))}\n"
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return {
        "docs/commands.md": "\n\n".join(commands()) + "\n",
        "docs/reference.md": "\n\n".join(plugins()) + "\n",
        **{f"leaderboards/{name}": bench.render_leaderboard(found, format) for name, format in PUBLISHED.items()},
        "README.md": re.sub(r"(?s)(?<=<!-- ranking -->\n).*(?=\n<!-- /ranking -->)", lambda _: ranking, readme),
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (ROOT / name).write_text(text, encoding="utf-8", newline="\n")
