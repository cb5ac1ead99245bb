"""Makes the reference pages for commands, plugins and the Python API from the code."""

import ast
import importlib
import inspect
import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

from typer.main import get_command

import bench
from bench.cli.main import app
from bench.workflows.catalogue import KINDS, built_in

from . import ROOT
from .markdown import bullets, code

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


def described(names: str, default: Any, meaning: str) -> str:
    return names + (f" ({code(default)})" if code(default) else "") + (f": {meaning}" if meaning else "")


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
