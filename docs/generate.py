"""Writes the pages that follow from the code and from the published records. `make generated` runs it."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.main import get_command

import bench
from bench.cli.main import app
from bench.report.leaderboard import charts, sheets
from bench.report.leaderboard.documents import markdown_table
from bench.report.leaderboard.page import titled
from bench.runner.specs import format_value
from bench.workflows.catalogue import KINDS, built_in

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- `make generated` writes this page. Don't edit it. -->"
PUBLISHED = {"README.md": "markdown", "index.html": "static", "heat-map.svg": "svg"}


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def described(names: str, default: Any, meaning: str) -> str:
    return names + (f" ({code(default)})" if code(default) else "") + (f": {meaning}" if meaning else "")


def code(value: Any) -> str:
    return "" if value is None or value == [] else f"`{format_value(value)}`"


def commands() -> Iterator[str]:
    yield from (NOTICE, "# Commands")
    yield "Defaults are in brackets. [Running](../running.md) explains profiles, configs and exit statuses."
    group: Any = get_command(app)
    flags = {name: flags_of(command) for name, command in group.commands.items()}
    first: dict[tuple[str, ...], str] = {}
    for name, lines in flags.items():
        first.setdefault(tuple(lines), name)
    uses = Counter(line for lines in first for line in lines)
    # Where one flag has several meanings, only the commonest is shared, so that its name is enough to find it.
    named = {line: name for lines in flags.values() for line, name in lines.items()}
    commonest = {named[line]: line for line, count in reversed(uses.most_common()) if count > 1}
    shared = [line for line in named if line in commonest.values()]
    yield from ("## Shared flags", bullets(shared))
    for name, lines in flags.items():
        yield from (f"## `bench {name}`", group.commands[name].help)
        if (twin := first[tuple(lines)]) != name:
            yield f"It takes the flags of `bench {twin}`."
            continue
        if own := [line for line in lines if line not in shared]:
            yield bullets(own)
        if common := [named[line] for line in lines if line in shared]:
            yield f"Shared flags: {', '.join(common)}."


def flags_of(command: Any) -> dict[str, str]:
    """Each flag's description, with its names."""
    hints, found = get_type_hints(command.callback), {}
    for param in command.params:
        hint = hints[param.name]
        names = [param.name.upper()] if param.param_type_name == "argument" else [*param.opts, *param.secondary_opts]
        choices = [value for kind in (hint, *get_args(hint)) if get_origin(kind) is Literal for value in get_args(kind)]
        meaning = [param.help or "", f"One of {', '.join(map(code, choices))}." if choices else ""]
        default = str(param.default) if isinstance(param.default, Path) else param.default
        label = "/".join(f"`{name}`" for name in names)
        found[described(label, default or None, " ".join(meaning).strip())] = label
    return found


def plugins() -> Iterator[str]:
    yield from (NOTICE, "# Plugins")
    yield "Set a parameter as in `--attack sem:lr=1e-3`. Defaults are in brackets, and a profile may have others."
    found = json.loads(built_in())
    points = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["entry-points"]
    for kind in KINDS:
        yield f"## {kind.capitalize()}"
        earlier: dict[str, list[str]] = {}
        by_name = {plugin["name"]: plugin for plugin in found[kind]}
        for plugin in (by_name[name] for name in points[f"bench.{kind}"] if name in by_name):
            yield from (f"### `{plugin['name']}`, version {plugin['version']}", plugin["description"])
            lines = [described(f"`{name}`", p["default"], p["description"]) for name, p in plugin["params"].items()]
            like = next((name for name, its in earlier.items() if len(its) > 1 and set(its) <= set(lines)), "")
            own = [line for line in lines if line not in earlier.get(like, [])]
            if like:
                yield f"It takes the parameters of `{like}`" + (", and these:" if own else ".")
            if own:
                yield bullets(own)
            earlier[plugin["name"]] = lines


def pages() -> dict[str, str]:
    found = bench.leaderboard(ROOT / "leaderboards")
    overview = f"\n{markdown_table(sheets.overview(found.overview))}\n"
    deep = next(board for board in found.boards if charts.bottom_rows(board))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return {
        "docs/reference/commands.md": "\n\n".join(commands()) + "\n",
        "docs/reference/plugins.md": "\n\n".join(plugins()) + "\n",
        **{f"leaderboards/{name}": bench.render_leaderboard(found, format) for name, format in PUBLISHED.items()},
        "leaderboards/depth.svg": titled(charts.against_depth(deep), "How deep must a vendor go?", deep, 640),
        "README.md": re.sub(r"(?s)(?<=<!-- ranking -->\n).*(?=\n<!-- /ranking -->)", lambda _: overview, readme),
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (ROOT / name).write_text(text, encoding="utf-8", newline="\n")
