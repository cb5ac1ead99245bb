"""Hashes of source code, so that nothing stored outlives the code that made it."""

import ast
import sys
import uuid
from functools import cache
from pathlib import Path

from bench.api.plugin import Plugin
from bench.hashing import digest, file_digest

_PROCESS = uuid.uuid4().hex


@cache
def harness_digest(*packages: str) -> str:
    root = Path(__file__).parents[1]
    files = [root / "hashing.py", *(file for package in packages for file in sorted((root / package).glob("*.py")))]
    return digest([file_digest(file) for file in files])


def source_digest(plugin: Plugin) -> str:
    """Covers the plugin and its base classes: their packages, or their files and the neighbours that those import."""
    files: set[Path] = set()
    sources = []
    for cls in type(plugin).__mro__:
        if not issubclass(cls, Plugin) or cls.__module__.startswith(("bench.api.", "bench.runner.")):
            continue
        module = sys.modules[cls.__module__]
        file = getattr(module, "__file__", None)
        if file is None or not Path(file).is_file():
            # A class from a notebook or a prompt has no file to hash, so its cells are reused within one process only.
            sources.append(f"{_PROCESS}{id(cls)}")
        elif module.__package__:
            # The whole top-level package; for a built-in, all of attacks/ or defenses/.
            top = Path(file).parents[module.__package__.count(".") - cls.__module__.startswith("bench.")]
            files.update(top.rglob("*.py"))
        elif Path(file).parent.name in ("site-packages", "dist-packages"):  # Its neighbours are other libraries.
            files.add(Path(file))
        else:
            files.update(with_neighbours(Path(file), set()))
    return digest(sorted(map(file_digest, files)), sources)


def with_neighbours(file: Path, seen: set[Path], root: Path | None = None) -> set[Path]:
    root = root or file.parent
    seen.add(file)
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or "."]
            for top in {name.partition(".")[0] for name in names} - {""}:
                for other in {*root.glob(f"{top}.py"), *(root / top).rglob("*.py")} - seen:
                    with_neighbours(other, seen, root)
    return seen
