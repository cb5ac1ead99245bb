"""Reading the YAML of configs, profiles and mixes."""

import re
from pathlib import Path
from typing import Any

import yaml

from bench.errors import InputError

MAX_BYTES = 256_000
MAX_DEPTH = 30
MAX_VALUES = 100_000
"""With aliases expanded, since a few lines of them can stand for billions of values."""

TAG = "tag:yaml.org,2002:"
# YAML 1.2's scalars. PyYAML follows 1.1, where 1e-3 is text, `off` is false, 042 is 34 and 1:30 is 90.
SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*",
    "float": r"[-+]?([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(TAG + kind, re.compile(rf"(?:{pattern})\Z")) for kind, pattern in SCALARS.items()]
    }


_Loader.add_constructor(TAG + "int", lambda _, node: int(node.value))


def read_yaml(path: Path, values: bool = True) -> dict[str, Any]:
    """Without `values` it only checks the file, so tags that another reader knows may stand in it."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a config. Is it the right file?")
        content = _parse(raw.decode("utf-8-sig"), values)
    except OSError as error:
        raise InputError(f"{path} can't be read ({error.strerror}). Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        hint = "Indent with spaces, not tabs." if "'\\t'" in cause else "Correct the YAML at or before that line."
        raise InputError(f"{path}{where}: {cause}. {hint}") from error
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{path} is not valid YAML ({str(error).splitlines()[0]}). Is it the right file?") from error
    if not isinstance(content, dict) or not content:
        found = "is empty" if content in (None, {}) else "holds no settings"
        raise InputError(f"{path}, line 1: the file {found}. Write lines of the form `name: value`.")
    return content


def _parse(text: str, values: bool) -> Any:
    depth = 0
    # The event stream is read without recursion, so it can measure nesting that would overflow the composer.
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _problem(f"it nests deeper than the limit of {MAX_DEPTH} levels", event)
    root = yaml.compose(text, _Loader)
    if root is None:
        return None
    _check(root)
    return _Loader("").construct_document(root) if values else {"checked": True}


def _check(root: yaml.Node) -> None:
    pending = [root]
    values = 0
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            continue
        values += len(node.value)
        if values > MAX_VALUES:
            raise _problem(f"with its aliases expanded it holds more than the limit of {MAX_VALUES:,} values", node)
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
            continue
        lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _problem("a key must be a name, not a list or mapping", key)
            if key.value in lines:
                raise _problem(f"{key.value!r} is a duplicate of the key on line {lines[key.value]}", key)
            lines[key.value] = key.start_mark.line + 1
            pending.append(value)


def _problem(problem: str, at: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark)
