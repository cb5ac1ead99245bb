"""Builds the `bench run` commands that supply a missing result, by editing the command of an existing record."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from bench.api.amounts import H100_FLOPS
from bench.api.budget import Budget
from bench.common.files import builtin_configs
from bench.ranking.threat import Threat, as_time
from bench.records.grouping import grouped
from bench.records.schema import Record
from bench.records.suites import scales
from bench.records.tracks import track_of
from bench.runner.budgets import size

MORE_BUDGET, MORE_ITEMS = 10, 4
LARGEST_MIX = "solid-500k"
_CAPS = ("budget", "query_tokens", "flops", "flops_per_parameter")
_WITHOUT_FLAG = ("fidelity_tokens", "full_training")
_RAISE_ADVICE = re.compile(r"Raise --(flops|query-tokens)(?: to (\d[\d.]*(?:e\+?\d+)?))?")
"""Matches the advice at the end of the `reason` of a cell that failed for lack of budget."""


def with_standard_attacks(record: Record) -> str:
    """Return the record's command, changed to run the standard attacks.

    An attack that scales may have had a budget too large for the others, so its budget becomes the top of a ladder.
    """
    is_rung = scales(record.attack) and any(flag in _words(record) for flag in ("--flops", "--query-tokens"))
    return _edited_command(record, ["auto"], _caps(record.budget) if is_rung else {})


def at_budget(record: Record, attacks: Iterable[str], budget: Budget, origins: Iterable[Record] = ()) -> str:
    """Return the record's command, changed to run these attacks with this budget.

    `origins` are records of those attacks. Their `--plugin` files are added to the command.
    """
    return _edited_command(record, attacks, _caps(budget), origins)


def in_full(records: Sequence[Record]) -> str:
    """Return the first record's command, changed to run these records' attacks without low-rank updates."""
    return _edited_command(records[0], (record.attack.label for record in records), {"full_training": "true"}, records)


def with_more_queries(record: Record, threat: Threat) -> str | None:
    """Return the record's command, changed to use the threat's budget and the largest query mix.

    Returns None if the record already uses that mix, or uses the user's own queries.
    """
    mix = record.queries[0].name
    if mix == LARGEST_MIX or mix not in builtin_configs("mixes"):
        return None
    return _edited_command(record, [record.attack.label], {**_caps(threat.budget), "queries": LARGEST_MIX})


def after_failures(records: Sequence[Record]) -> str:
    """Return a command that runs the failed cells again, raising each budget cap that one of them ran into."""
    first, caps = records[0], records[0].budget.model_dump()
    for record in records:
        if found := _RAISE_ADVICE.search(record.reason or ""):
            name = found[1].replace("-", "_")
            # The amount named is only the first shortfall, so the cap grows at least tenfold.
            wanted = max(float(found[2] or 0), MORE_BUDGET * (getattr(record.budget, name) or 0))
            caps[name] = caps[name] and max(caps[name], round(wanted))
    raised = Budget(**caps)
    attacks = (record.attack.label for record in records)
    return _edited_command(first, attacks, {} if raised == first.budget else _caps(raised), records)


def with_more_items(record: Record, origins: Sequence[Record], budget: Budget | None = None) -> str | None:
    """Return the record's command, changed to score more items or held-out text. None if there is no more.

    It runs the standard attacks and those of `origins`, up to `budget` if one is given, or else with the record's caps.
    """
    values: dict[str, object] = {}
    if any(score.n < score.total for score in record.scores.values()):
        values["limit"] = MORE_ITEMS * max(score.n for score in record.scores.values())
    if record.tuning and record.tuning.basis != "scores":
        tokens = int(record.provenance.settings.get("fidelity_tokens", 0))
        values["fidelity_tokens"] = max(MORE_ITEMS * tokens, 16_384)
    caps = _caps(budget) if budget else {}
    attacks = ["auto", *(origin.attack.label for origin in origins)]
    return _edited_command(record, attacks, {**values, **caps}, origins) if values else None


def _caps(budget: Budget) -> dict[str, object]:
    """Return the settings that give this budget in place of a command's own. An empty list only removes a flag."""
    caps: dict[str, object]
    if budget.flops:
        caps = {"budget": as_time(budget.flops / H100_FLOPS), "query_tokens": budget.query_tokens or []}
    else:
        caps = {"query_tokens": budget.query_tokens, "flops": None, "flops_per_parameter": None}
    return {**{name: [] for name in _CAPS}, **caps}


def _edited_command(
    record: Record, attacks: Iterable[str], values: Mapping[str, object], origins: Iterable[Record] = ()
) -> str:
    """Return the record's command with these attacks and settings, and with the plugin files of `origins`."""
    names = list(dict.fromkeys(attacks))
    names = [name for name in names if "auto" not in names or name not in track_of(record).attacks]
    words = _words(record)
    files = [file for one in (record, *origins) for flag, file in pairwise(_words(one)) if flag == "--plugin"]
    for name, value in {"plugin": list(dict.fromkeys(files)), "attack": names, **values}.items():
        flag = f"--{name.replace('_', '-')}"
        for place in reversed(range(len(words) - 1)):
            if words[place] == flag or (words[place] == "--set" and words[place + 1].startswith(f"{name}=")):
                del words[place : place + 2]
        if value is None or name in _WITHOUT_FLAG:
            words += ["--set", f"{name}={'null' if value is None else value}"]
        else:
            words += [word for one in (value if isinstance(value, list) else [value]) for word in (flag, str(one))]
    return shlex.join(words)


def _words(record: Record) -> list[str]:
    try:
        return shlex.split(record.provenance.command)
    except ValueError:  # A submitted record's command may be any text.
        return ["bench", "run"]


def first_rung(records: Sequence[Record]) -> Record:
    """Return one of these records, at the seed and the budget at which most attacks have run."""
    by_budget = sorted(records, key=lambda record: size(record.budget))
    return max(grouped(by_budget, lambda record: (record.seed, record.budget)).values(), key=len)[0]
