"""Reads the named suites of standard attacks, and says which attacks can use a larger budget."""

import math
from collections.abc import Iterable

from bench.common.files import configs_folder
from bench.common.yaml_files import read_yaml
from bench.records.built_in import built_in_steps
from bench.records.schema import AttackUse, Record

SUITES: dict[str, dict[str, dict[str, int]]] = read_yaml(configs_folder() / "suites.yaml")
"""For each suite and track, the standard attacks with the oldest version that counts."""
SUITE = list(SUITES)[-1]
"""The name of the current suite."""


def newest_suite(names: Iterable[str]) -> str:
    """Return the newest of these suites. One that this release doesn't know counts as the current one."""
    return max((name if name in SUITES else SUITE for name in names), key=list(SUITES).index, default=SUITE)


def scales(attack: AttackUse) -> bool:
    """Whether the attack may be able to use any larger budget. Only a built-in one is trusted to say that it can't."""
    steps = built_in_steps(attack.name)
    return not steps or any(step.get("scales") for step in steps)


def can_use_more(record: Record) -> bool:
    """Whether a larger budget could make this run's attack stronger in a way that no other standard attack covers.

    That is so if it scales, or if a cap may have cut it short. A general attack that trains always runs into its cap,
    and leaves the larger budgets to those that scale.
    """
    if scales(record.attack):
        return True
    cost, caps = record.cost, record.budget
    near_cap = 2 * cost.flops >= (caps.flops or math.inf) or 2 * cost.query_tokens >= (caps.query_tokens or math.inf)
    return near_cap and (not cost.steps or bool(record.attack.aims))
