"""Writing a new plugin's package."""

import keyword
from pathlib import Path
from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

from bench.api.registry import Registry, is_name, normalise
from bench.common.errors import InputError, unknown_name
from bench.common.files import check_empty


def new(
    kind: Literal["defense", "attack"], name: str, folder: str | Path | None = None, *, offloaded: bool = False
) -> Path:
    """Write a package that installs and runs as it is, into `folder` or one of this name. Returns the folder.

    With `offloaded`, the defense releases every matrix in disguise.
    """
    if offloaded and kind != "defense":
        raise InputError("--offloaded chooses a defense's template. Leave it out for an attack.")
    if kind not in ("defense", "attack"):
        raise unknown_name("kind of plugin", kind, ["defense", "attack"])
    name, registry = normalise(name), Registry()
    if not is_name(name):
        raise InputError(f"{name!r} can't name a {kind}. Use lower-case letters, digits and hyphens, as in my-{kind}.")
    if name in registry.defenses.names | registry.attacks.names:
        raise InputError(f"There is already a plugin named {name!r}. Choose another name.")
    class_name = name.title().replace("-", "")
    if not class_name.isidentifier() or keyword.iskeyword(class_name):
        class_name = kind.title() + class_name
    module, home = f"bench_{name.replace('-', '_')}", Path(folder or name).expanduser()
    check_empty(home, "--folder")
    templates = Environment(loader=PackageLoader(__package__), undefined=StrictUndefined, keep_trailing_newline=True)
    files = {"pyproject.toml": "pyproject.toml", "README.md": "README.md"}
    files |= {f"{module}.py": "offloading.py" if offloaded else f"{kind}.py", f"test_{module}.py": "test.py"}
    for file, template in files.items():
        text = templates.get_template(f"{template}.jinja").render(
            kind=kind, name=name, module=module, class_name=class_name
        )
        (home / file).write_text(text, encoding="utf-8")
    return home
