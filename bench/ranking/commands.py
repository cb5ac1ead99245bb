"""The commands that would settle a doubt, each made from the one that repeats a record."""

import re
import shlex
from collections.abc import Mapping, Sequence

from bench.api.budget import Budget
from bench.common.files import shipped
from bench.ranking.threat import Threat
from bench.records.schema import Record

MORE_BUDGET, MORE_ITEMS = 10, 4
LARGEST_MIX = "solid-500k"
_RAISE = re.compile(r"Raise --(flops|query-tokens)(?: to (\d[\d.]*(?:e\+?\d+)?))?")
"""How the reason of a cell that was starved ends."""


def with_attack(record: Record, attack: str = "auto") -> str:
    return _changed(record, {"attack": attack})


def at_budget(record: Record, attack: str, budget: Budget) -> str:
    """Run an attack with these caps. A cap of None is lifted, also where the profile has one."""
    flops = {"flops": f"{budget.flops:.4g}"} if budget.flops else {"flops": None, "flops_per_parameter": None}
    return _changed(record, {"attack": attack, "query_tokens": budget.query_tokens, **flops})


def at_threat(record: Record, threat: Threat, attack: str | None = None) -> str:
    """Run an attack with all that the threat allows. By default that is `auto`, and the record's if it has aims."""
    command = at_budget(record, attack or "auto", Budget(flops=threat.flops, query_tokens=threat.query_tokens))
    return command + f" --attack {shlex.quote(record.attack.label)}" * bool(record.attack.aims and not attack)


def with_more_budget(record: Record) -> str:
    return at_budget(record, record.attack.label, record.budget.times(MORE_BUDGET))


def with_more_queries(record: Record, threat: Threat) -> str | None:
    """Run at the threat on the largest mix. None if the record has that already, or the user's own queries."""
    mix = record.queries[0].name
    if mix == LARGEST_MIX or mix not in shipped("mixes"):
        return None
    return with_values(at_threat(record, threat), {"queries": LARGEST_MIX})


def after_failures(records: Sequence[Record]) -> str:
    """Run the failed cells again, with every cap raised that one of them names as the cause."""
    first, caps = records[0], records[0].budget.model_dump()
    for record in records:
        if found := _RAISE.search(record.reason or ""):
            name = found[1].replace("-", "_")
            # A first shortfall often hides the next, so a cap that is raised at all is raised generously.
            wanted = max(float(found[2] or 0), MORE_BUDGET * (getattr(record.budget, name) or 0))
            caps[name] = caps[name] and max(caps[name], round(wanted))
    attacks = list(dict.fromkeys(record.attack.label for record in records))
    raised = Budget(**caps)
    command = with_attack(first, attacks[0]) if raised == first.budget else at_budget(first, attacks[0], raised)
    return " ".join([command, *(f"--attack {shlex.quote(attack)}" for attack in attacks[1:])])


def with_more_items(record: Record) -> str | None:
    """Score more items, and more text where the figure rests on a KL. None if every item is scored already."""
    values: dict[str, object] = {"attack": "auto"}
    if any(score.n < score.total for score in record.scores.values()):
        values["limit"] = MORE_ITEMS * max(score.n for score in record.scores.values())
    if record.tuning and record.tuning.basis != "scores":
        tokens = int(record.provenance.settings.get("fidelity_tokens", 0))
        values["fidelity_tokens"] = max(MORE_ITEMS * tokens, 16_384)
    return _changed(record, values) if len(values) > 1 else None


def _changed(record: Record, values: Mapping[str, object]) -> str:
    return with_values(record.provenance.command, values)


def with_values(command: str, values: Mapping[str, object]) -> str:
    """The command with these settings in place of any that it has. Those with no flag, and None, go by `--set`."""
    try:
        words = shlex.split(command)
    except ValueError:  # Nothing vouches for an entry's command.
        words = ["bench", "run"]
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        for place in reversed(range(len(words) - 1)):
            if words[place] == flag or (words[place] == "--set" and words[place + 1].startswith(f"{name}=")):
                del words[place : place + 2]
        if value is None or name in ("fidelity_tokens", "flops_per_parameter"):
            words += ["--set", f"{name}={'null' if value is None else value}"]
        else:
            words += [flag, str(value)]
    return shlex.join(words)
