"""Hash a plugin's source files, so that its cells run again when one of them changes."""

import ast
import sys
import uuid
from functools import cache
from pathlib import Path

from bench.api.plugin import Plugin
from bench.common.fingerprint import code_digest
from bench.common.hashing import digest
from bench.runner.chains.chain import members

_PROCESS = uuid.uuid4().hex


def source_digest(plugin: Plugin) -> str:
    """Hash the files that define the plugin's class, its base classes and any steps, and their local imports."""
    files: set[Path] = set()
    sources = []
    for cls in (cls for member in members(plugin) for cls in type(member).__mro__):
        if not issubclass(cls, Plugin) or cls.__module__.startswith(("bench.api.", "bench.runner.")):
            continue
        module = sys.modules[cls.__module__]
        file = Path(getattr(module, "__file__", None) or "")
        if not file.is_file():
            # A class from a notebook or a prompt has no file to hash, so its cells are reused within one process only.
            sources.append(f"{_PROCESS}{id(cls)}")
        elif cls.__module__.startswith("bench.studies."):  # The harness's hash leaves out a study's folder.
            files.update(file.parent.rglob("*.py"))
        elif cls.__module__.startswith("bench."):
            files.update(_with_siblings(file))
        elif module.__package__:  # A third-party package may import in ways that we can't follow, so all of it counts.
            files.update(file.parents[module.__package__.count(".")].rglob("*.py"))
        elif file.parent.name in ("site-packages", "dist-packages"):  # Its neighbours are other libraries.
            files.add(file)
        else:
            files.update(with_neighbours(file, set()))
    return digest(sorted(map(code_digest, files)), sources)


@cache
def _with_siblings(file: Path) -> frozenset[Path]:
    """Return a built-in plugin's file and all the files that it imports relatively, at any depth."""
    found = {file}
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            place = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for module in (place, *(place / alias.name for alias in node.names)):
                for other in filter(Path.is_file, (module.with_suffix(".py"), module / "__init__.py")):
                    found |= _with_siblings(other) if other != file else set()
    return frozenset(found)


def with_neighbours(file: Path, seen: set[Path], root: Path | None = None) -> set[Path]:
    """Return `seen` with a file added, and all the modules and packages beside it that it imports, at any depth."""
    root = root or file.parent
    seen.add(file)
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or "."]
            for top in {name.partition(".")[0] for name in names} - {""}:
                for other in {*root.glob(f"{top}.py"), *(root / top).rglob("*.py")} - seen:
                    with_neighbours(other, seen, root)
    return seen
