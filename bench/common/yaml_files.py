"""Reads the YAML files of configs, profiles and query mixes, with limits on their size and nesting."""

from pathlib import Path
from typing import Any

from ruamel import yaml
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from bench.common.decoding import decode
from bench.common.errors import InputError

MAX_BYTES = 256_000
MAX_DEPTH = 30
MAX_VALUES = 100_000
"""The most values that a file may hold once its aliases are expanded. A few lines of aliases can stand for billions."""


class _Constructor(SafeConstructor):
    """A safe YAML constructor that leaves dates and `=` as strings, as YAML 1.2 does."""


for _kind in ("timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_kind}", SafeConstructor.construct_yaml_str)


def read_yaml(path: Path, values: bool = True) -> dict[str, Any]:
    """Read a YAML mapping, and raise `InputError` with the line number if it is invalid.

    With `values=False` the file is only validated. That is for lm-eval's task files, which may hold its own tags.
    """
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a config. Is it the right file?")
        text, encoding = decode(raw, path)
        if not values and encoding != "UTF-8":
            raise InputError(f"{path} is not UTF-8, which is all that lm-eval reads. Save the file as UTF-8.")
        content = _parse(text, values)
    except OSError as error:
        raise InputError(f"{path} can't be read ({error.strerror}). Check the path.") from error
    except MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        hint = "Indent with spaces, not tabs." if "'\\t'" in cause else "Correct the YAML at or before that line."
        raise InputError(f"{path}{where}: {cause}. {hint}") from error
    except (YAMLError, AssertionError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{path} is not valid YAML ({str(error).splitlines()[0]}). Is it the right file?") from error
    if not isinstance(content, dict) or not content:
        found = "is empty" if content in (None, {}) else "holds no settings"
        raise InputError(f"{path}, line 1: the file {found}. Write lines of the form `name: value`.")
    return content


def _parse(text: str, values: bool) -> Any:
    reader = yaml.YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    depth = 0
    # The event stream is read without recursion, so it can measure nesting that would overflow the composer.
    for event in reader.parse(text):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _problem(f"it nests deeper than the limit of {MAX_DEPTH} levels", event)
    root = reader.compose(text)
    if root is None:
        return None
    _check(root)
    return reader.constructor.construct_document(root) if values else {"checked": True}


def _check(root: yaml.Node) -> None:
    """Raise if a mapping has a duplicate or non-scalar key, or if the document holds more than `MAX_VALUES` values."""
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


def _problem(problem: str, at: Any) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=at.start_mark)
