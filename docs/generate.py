"""Write the reference pages from the code, and the tables of results from the records. `make generated` runs it."""

import ast
import importlib
import inspect
import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

from typer.main import get_command

import bench
from bench.cli.main import app
from bench.ranking.board import Leaderboard, Result, Row
from bench.report.formats import duration, flops, percent, tokens, with_interval
from bench.report.leaderboard import wording
from bench.report.leaderboard.page import victims_svg
from bench.report.leaderboard.victims import VictimCosts, victims_of
from bench.runner.specs import format_value
from bench.workflows.catalogue import KINDS, built_in

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- `make generated` writes this page. Don't edit it. -->"
PLUGIN_PACKAGES = ("api", "common", "data", "models", "serving", "training")
"""A public name from one of these packages is for plugins, unless it is in `ONLY_FOR_SCRIPTS`."""
ONLY_FOR_SCRIPTS = ("Registry", "WandbFailure", "load_export")
BUILT_BY_THE_HARNESS = (
    "Anatomy",
    "Answer",
    "Context",
    "GameContext",
    "Meter",
    "Predictor",
    "Replica",
    "Target",
    "Victim",
)
"""No plugin calls these classes, so the reference leaves out their constructors."""
EXAMPLE_PAGES = ("writing-a-defense.md", "writing-an-attack.md", "examples.md")

SMALL, SMALL_TUNED = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE, LARGE_TUNED = "HuggingFaceTB/SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SOLID_PAPER_ATTACKS = ("sem", "ft-closed", "ft-all", "distill")
IN_PLAIN_WORDS = {
    "fully-secured": "keeps every weight in the enclave",
    "sap-dp": "keeps most layers in the enclave, and adds noise to the output",
    "darknetz": "keeps the last layer in the enclave",
    "solid": "keeps one or a few bottom layers in the enclave",
    "taylormlp": "replaces some weights with Taylor coefficients",
    "slip": "keeps each matrix's leading singular parts in the enclave",
    "translinkguard": "shuffles each layer's weights by a secret key",
    "coreguard": "shuffles the upper layers' weights by a secret key",
    "soter": "keeps a fifth of the matrices in the enclave, and scales the others",
    "teeslice": "keeps only the fine-tuning in the enclave",
}
"""What the README says that each defense does. For any other defense it shows the docstring's first line."""


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def described(names: str, default: Any, meaning: str) -> str:
    return names + (f" ({code(default)})" if code(default) else "") + (f": {meaning}" if meaning else "")


def code(value: Any) -> str:
    return "" if value is None or value == [] else f"`{format_value(value)}`"


def commands() -> Iterator[str]:
    yield from (NOTICE, "# Commands")
    yield (
        'A flag\'s default is in brackets, and a flag marked "Repeats" may be given several times. '
        "[Running](../running.md) explains profiles, configs and exit statuses."
    )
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
    """Map the description of each of a command's flags to that flag's names."""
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


def public_names() -> dict[str, str]:
    """Map each public name to the module that `bench/__init__.pyi` imports it from."""
    stub = ast.parse((ROOT / "bench" / "__init__.pyi").read_text(encoding="utf-8"))
    imports = (node for node in stub.body if isinstance(node, ast.ImportFrom) and node.module)
    return {alias.name: f"bench.{node.module}" for node in imports for alias in node.names}


def plugin_names() -> list[str]:
    """List the public names that a plugin may need."""
    names = (name for name, module in public_names().items() if module.split(".")[1] in PLUGIN_PACKAGES)
    return [name for name in names if name not in ONLY_FOR_SCRIPTS]


def example_links() -> dict[str, str]:
    """Map each public name that an example uses to a link to the first such example."""
    links: dict[str, str] = {}
    for page in EXAMPLE_PAGES:
        for section in (ROOT / "docs" / page).read_text(encoding="utf-8").split("\n## "):
            title = section.partition("\n")[0].removeprefix("# ")
            anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            programs = "".join(re.findall(r"(?ms)^```python\n(.*?)^```$", section))
            for name in re.findall(r"\bbench\.(\w+)", programs):
                links.setdefault(name, f"[{title}](../{page}#{anchor})")
    return links


def definitions(body: Sequence[ast.stmt]) -> Iterator[tuple[str, ast.stmt, str]]:
    """Yield the name, the statement and the docstring of each class, function and variable that `body` defines."""
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield node.name, node, ast.get_docstring(node) or ""
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            doc = ast.get_docstring(ast.Module(body=[following] if following else [], type_ignores=[]))
            yield ast.unparse(target), node, doc or ""


def signature(node: ast.stmt) -> str:
    if isinstance(node, ast.ClassDef):
        bases = ", ".join(map(ast.unparse, node.bases))
        return f"class {node.name}({bases})".removesuffix("()")
    if not isinstance(node, ast.FunctionDef):
        return ast.unparse(node)
    returns = ast.unparse(node.returns) if node.returns else "None"
    if any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list):
        return f"{node.name}: {returns}"
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args)).replace("=", " = ")
    return f"{node.name}({arguments}) -> {returns}"


def members(public: type) -> dict[str, tuple[str, str]]:
    """Map each public member of a class, inherited ones included, to its signature and its docstring."""
    found = {}
    for owner in (base for base in reversed(public.__mro__) if base.__module__.startswith("bench.")):
        node = cast("ast.ClassDef", ast.parse(inspect.getsource(owner)).body[0])
        for name, member, doc in definitions(node.body):
            if name == "__init__" and isinstance(member, ast.FunctionDef):
                if public.__name__ not in BUILT_BY_THE_HARNESS:
                    found[name] = signature(member), doc
                for target, _, meaning in definitions(member.body):
                    if attribute := re.fullmatch(r"self\.([a-z]\w*)", target):
                        found[attribute[1]] = attribute[1], meaning
            elif not name.startswith(("_", "model_config")) or name == "__call__":
                found.setdefault(name, (signature(member), doc))
    return found


def api_entry(name: str, module: str, example: str | None, holder: ModuleType = bench) -> Iterator[str]:
    value = getattr(holder, name)
    has_source = inspect.isclass(value) or inspect.isfunction(value)
    source = inspect.getsource(importlib.import_module(value.__module__ if has_source else module))
    *_, (_, node, doc) = (found for found in definitions(ast.parse(source).body) if found[0] == name)
    yield from (f"### `{holder.__name__}.{name}`", f"```text\n{signature(node)}\n```", doc)
    if isinstance(node, ast.ClassDef):
        yield bullets(
            described(f"`{declared}`", None, " ".join(meaning.split())) for declared, meaning in members(value).values()
        )
    if example:
        yield f"Example: {example}."


def api() -> Iterator[str]:
    yield from (NOTICE, "# Python API")
    yield "These are all of the public names of `bench`. Any name that is not listed here may change without notice."
    modules, for_plugins, examples = public_names(), set(plugin_names()), example_links()
    for title, names in {"For plugins": for_plugins, "For scripts": modules.keys() - for_plugins}.items():
        yield f"## {title}"
        for name in sorted(names, key=lambda name: (name.lower(), name)):
            yield from filter(None, api_entry(name, modules[name], examples.get(name)))
    yield from ("## For tests", inspect.getdoc(bench.testing) or "")
    for name in ("FAMILIES", "network", "queries", "save", "tokenizer"):
        yield from filter(None, api_entry(name, "bench.testing", None, bench.testing))


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headers, ["---"] * len(headers), *rows])


def megabytes(price: dict[str, float | None]) -> str:
    size = price["secured_megabytes"] or 0
    return f"{size:.0f}" if size >= 1 else "under 1"


def victim_named(found: Leaderboard, model: str) -> VictimCosts:
    return next(victim for victim in victims_of(found) if victim.model == model)


def defended(found: Leaderboard, model: str) -> list[Row]:
    """Return the row of each defense that was attacked on a model, in the order of the cost of half."""
    return [row for row in victim_named(found, model).rows if row.defense != "none"]


def in_plain_words(row: Row) -> str:
    if row.defense.startswith("layers") and row.secured_layers == list(range(len(row.secured_layers))):
        return f"keeps the bottom {len(row.secured_layers)} layers in the enclave"
    return IN_PLAIN_WORDS.get(row.defense, row.summary)


def half_in_plain_words(row: Row) -> str:
    if not (row.cost and row.cost.breaks):
        return wording.status(row) + ", but it degrades the model" * wording.degrades(row)
    asked = f"{tokens(row.cost.query_tokens)} tokens" if row.cost.query_tokens else "no tokens"
    return f"{asked} and {duration(row.cost.h100_seconds)}" if row.cost.flops else "no tokens and no arithmetic"


def ranking(found: Leaderboard, model: str) -> str:
    """Make a table for the README, which uses only words that the README explains.

    So that it fits on a screen, it leaves out the shallow settings of `layers`, and several defenses that fall with no
    query share one row, which shows the costliest of them.
    """
    rows = defended(found, model)
    rows = [row for row in rows if not row.defense.startswith("layers") or len(row.secured_layers) > 2]
    unasked = [row for row in rows if row.cost and row.cost.breaks and not row.cost.query_tokens]
    unasked = unasked if unasked[1:] else []
    lines = [
        [
            f"`{row.defense}`",
            in_plain_words(row),
            megabytes(row.price),
            half_in_plain_words(row),
            wording.protection(row),
        ]
        for row in rows
        if all(row is not other for other in unasked)
    ]
    if unasked:
        names = ", ".join(sorted(f"`{row.defense}`" for row in unasked))
        sizes = sorted((row.price for row in unasked), key=lambda price: price["secured_megabytes"] or 0)
        share = wording.protection(unasked[0].model_copy(update={"protection_bound": "at_most"}))
        most = max(row.cost.h100_seconds for row in unasked if row.cost)
        half = f"no tokens and at most {duration(most)}"
        lines.append(
            [names, "disguise the weights, or keep some in the enclave", f"up to {megabytes(sizes[-1])}", half, share]
        )
    cost = "Cost of copying half: tokens sent, and H100 arithmetic"
    return table(["Defense", "What it does", "Enclave, MB", cost, "Share of the cost with every weight secured"], lines)


def cost_of_half(row: Row) -> list[str]:
    """Return the cells under `HALF_HEADERS`."""
    cost = row.cost
    half = f"{wording.spending(cost)}, by `{attack_of(cost.result)}`" if cost and cost.breaks else wording.status(row)
    return [half, wording.protection(row)]


def finished_runs(found: Leaderboard, model: str) -> dict[str, list[tuple[Row, Result]]]:
    """Map each defense to its finished runs on a model, from every budget and set of items."""
    runs: dict[str, list[tuple[Row, Result]]] = {}
    for board in (board for board in found.boards if board.model == model):
        for row in board.rows:
            finished = [(row, result) for result in row.results if result.figure is not None]
            runs.setdefault(row.records[0].defense.label, []).extend(finished)
    return runs


def attack_of(result: Result) -> str:
    return result.records[0].attack.label


def strongest(runs: Iterable[tuple[Row, Result]], attacks: Sequence[str] = ()) -> tuple[Row, Result] | None:
    """Find the run that copies the most, among those of `attacks` if any are named."""
    chosen = (run for run in runs if not attacks or attack_of(run[1]) in attacks)
    return max(chosen, key=lambda run: run[1].figure or 0, default=None)


def copied(run: tuple[Row, Result] | None) -> str:
    return with_interval(run[1].figure, run[1].figure_interval) if run else ""


HALF_HEADERS = ["Cost of half", "Protection"]
RUN_HEADERS = ["Enclave, MB", "Attack", "Share copied", "KL", "Query tokens", "FLOPs"]


def run_cells(row: Row, result: Result) -> list[str]:
    figures = [copied((row, result)), f"{result.metrics['kl']:.2f}", f"{result.spent.query_tokens:,.0f}"]
    return [
        megabytes(row.price),
        f"`{attack_of(result)}`{wording.whose(row, result)}",
        *figures,
        flops(result.spent.flops),
    ]


def worst_cases(found: Leaderboard, model: str, baselines: dict[str, Sequence[str]]) -> str:
    """Tabulate each defense's cost of half and strongest attack, beside the strongest of each group of baselines."""
    runs, rows = finished_runs(found, model), []
    for row in defended(found, model):
        if row.worst_case and not row.defense.startswith("layers"):
            others = [copied(strongest(runs[row.defense], attacks)) for attacks in baselines.values()]
            rows.append([f"`{row.defense}`", *cost_of_half(row), *run_cells(row, row.worst_case), *others])
    return table(["Defense", *HALF_HEADERS, *RUN_HEADERS, *baselines], rows)


def every_attack(found: Leaderboard, model: str, defense: str) -> str:
    """Tabulate every finished run against one defense, from the one that copies the least."""
    runs = sorted(finished_runs(found, model)[defense], key=lambda run: run[1].figure or 0)
    return table(RUN_HEADERS[1:], (run_cells(*run)[1:] for run in runs))


def by_depth(found: Leaderboard) -> str:
    layers = (row for row in defended(found, SMALL) if row.defense.startswith("layers"))
    rows = (
        [str(len(row.secured_layers)), *cost_of_half(row), *run_cells(row, row.worst_case)]
        for row in sorted(layers, key=lambda row: len(row.secured_layers))
        if row.worst_case
    )
    return table(["Secured bottom layers", *HALF_HEADERS, *RUN_HEADERS], rows)


def large_models(found: Leaderboard) -> str:
    """Tabulate each attack's best run for each number of secured layers, on the models of over 1B parameters."""
    rows = []
    for model in (LARGE, "microsoft/phi-1_5"):
        for defense, runs in finished_runs(found, model).items():
            best = {}
            for row, result in sorted(runs, key=lambda run: run[1].figure or 0):
                # A defense that searches for its layers may have secured others in another run.
                record = result.finished[0]
                cells = [megabytes(record.price), *run_cells(row, result)[1:]]
                best[len(record.defense.secured_layers), attack_of(result)] = cells
            name = model.rpartition("/")[2]
            rows += [[name, f"`{defense}`", str(layers), *cells] for (layers, _), cells in sorted(best.items())]
    return table(["Model", "Defense", "Secured layers", *RUN_HEADERS], rows)


def privacy(found: Leaderboard) -> str:
    defenses, rows = ("none", "sap-dp"), []
    for game in (game for game in found.games if game.game != "customize"):
        metrics = {row.defense: row.metrics for row in game.rows}
        for metric in game.columns:
            figures = [percent(metrics[defense][metric]) for defense in defenses]
            rows.append([f"`{game.attack}`", game.model.rpartition("/")[2], f"`{metric}`", *figures])
    return table(["Attack", "Model", "Metric", *map(code, defenses)], rows)


def customisation(found: Leaderboard) -> str:
    defenses, rows = ("none", "solid", "darknetz", "sap-dp"), []
    for game in (game for game in found.games if game.game == "customize"):
        metrics = {row.defense: row.metrics for row in game.rows}
        figures = [metrics["none"]["guessing"], *(metrics[defense]["after"] for defense in defenses)]
        rows.append([game.rows[0].records[0].attack.params["domain"], *map(percent, figures)])
    return table(["Domain", "Always giving the commonest answer", *map(code, defenses)], rows)


def with_tables(page: str, tables: dict[str, str]) -> str:
    """Read a page, and put each table between the markers `<!-- NAME -->` and `<!-- /NAME -->`."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for name, content in tables.items():
        before, start, rest = text.partition(f"<!-- {name} -->")
        _, end, after = rest.partition(f"<!-- /{name} -->")
        if not end:
            raise ValueError(f"{page} lacks the markers <!-- {name} --> and <!-- /{name} -->.")
        text = f"{before}{start}\n\n{content}\n\n{end}{after}"
    return text


@cache
def published() -> Leaderboard:
    return bench.leaderboard(ROOT / "leaderboards")


def pictures() -> dict[str, str]:
    """Map the path of each generated picture to its SVG, whose layout may differ with the installed fonts."""
    return {"docs/cost-of-a-copy.svg": victims_svg(victim_named(published(), SMALL)) or ""}


def pages() -> dict[str, str]:
    """Map the path of each page that is generated, wholly or in part, to its current text."""
    found = published()
    rankings = {"ranking": ranking(found, SMALL), "ranking-tuned": ranking(found, SMALL_TUNED)}
    results = {
        "tuned": worst_cases(found, SMALL_TUNED, {"Copied by `base-fill`": ["base-fill"]}),
        "chains": every_attack(found, SMALL_TUNED, "loro:rank=36"),
        "tuned-large": worst_cases(found, LARGE_TUNED, {}),
        "private": worst_cases(
            found, SMALL, {"Copied by `untrained`": ["untrained"], "By the SOLID paper's attacks": SOLID_PAPER_ATTACKS}
        ),
        "depth": by_depth(found),
        "large": large_models(found),
        "privacy": privacy(found),
        "customisation": customisation(found),
    }
    return {
        "docs/reference/api.md": "\n\n".join(api()) + "\n",
        "docs/reference/commands.md": "\n\n".join(commands()) + "\n",
        "docs/reference/plugins.md": "\n\n".join(plugins()) + "\n",
        "docs/results.md": with_tables("docs/results.md", results),
        "README.md": with_tables("README.md", rankings),
    }


if __name__ == "__main__":
    for name, text in (pages() | pictures()).items():
        (ROOT / name).write_text(text, encoding="utf-8", newline="\n")
