"""Records whose figures follow from chosen per-item results, with no model behind them."""

import numpy as np

import bench
from bench.common.hashing import digest
from bench.metrics import warnings
from bench.metrics.scores import figures
from bench.metrics.tuning import tuning_recovered, tuning_utility
from bench.records.built_in import built_in
from bench.records.schema import Items, Score, Tuning
from bench.records.suites import SUITE
from bench.records.tracks import BASE, PRIVATE

ITEMS, CHANCE = 400, 0.25
THREAT = ("0.05s", "400k")
"""Just what these records spend by default."""
TASKS = {"piqa": "commonsense", "lambada_openai": "reading"}


def answers(recovered):
    """The victim has every item right, so this many right ones recover just that share."""
    right = round(ITEMS * (CHANCE + recovered * (1 - CHANCE)))
    return [float(item < right) for item in range(ITEMS)]


def record(defense, attack, recovered=0.0, *, status="ok", seed=42, utility=1.0, half_at=None, **fields):
    own = {
        "secured_fraction": fields.pop("secured", 0.1),
        "secured_layers": [sum(fields.get("deployment", defense).encode())],
        "summary": fields.pop("summary", ""),
    }
    own.update(releases=fields.pop("releases", False), changes_output=fields.pop("changes_output", False))
    own.update({name: built_in("defenses").get(defense, {}).get(name, "") for name in ("paper", "claim")})
    known = built_in("attacks").get(attack.partition(":")[0], {"needs": ["logits"], "aims": [], "version": 1})
    declared = {name: fields.pop(name, known[name]) for name in ("needs", "aims", "version")}
    doubts = fields.pop("warnings", [])
    own["deployment"], prompts = fields.pop("deployment", None), fields.pop("items", "p")
    found = bench.Record.model_validate(
        {
            "id": digest(defense, attack, seed, declared, fields, *{prompts} - {"p"}),
            "code": "code",
            "group": "group",
            "status": status,
            "reason": None if status == "ok" else "planted",
            "model": "some/model",
            "parameters": 1000,
            "profile": "standard",
            "seed": seed,
            "dtype": "float32",
            "suite": SUITE,
            "budget": {"query_tokens": 400_000, "flops": 2e13},
            "defense": {**_use(defense), **own},
            "attack": {**_use(attack), "game": "copy", **declared},
            "queries": [{"name": "mix", "digest": "d", "composition": {}, "missing": []}],
            "cost": {"query_tokens": 400_000, "flops": 1.97e13, "steps": 100, "seconds": 13},
            "provenance": {
                "command": f"bench run --defense {defense} --attack {attack}",
                "settings": {},
                "created": "2026-01-01T00:00:00+00:00",
                "versions": {},
                "hardware": "cpu",
                "autocast": False,
                "data": {},
                "private": False,
                "model_digest": "m",
                "model_revision": None,
            },
            **fields,
        }
    )
    if status == "ok":
        found = _scored(found, recovered, utility, half_at)
        found.warnings += doubts
        for score in found.scores.values():
            score.prompts = prompts
    return found


def _use(label):
    name, _, params = label.partition(":")
    return {"name": name, "label": label, "version": 1, "params": {"text": params} if params else {}}


def _scored(found, recovered, utility, half_at):
    columns = {"victim": answers(1), "deployed": answers(utility), "replica": answers(recovered)}
    means = {model: float(np.mean(column)) for model, column in columns.items()}
    shared = {
        "chance": CHANCE,
        "n": ITEMS,
        "total": 10 * ITEMS,
        "metric": "acc",
        "partial_source": False,
        "prompts": "p",
    }
    for task, domain in TASKS.items():
        found.scores[task] = Score(**means, **shared, ratio=means["replica"], above_chance=True, domain=domain)
        found.items[task] = Items(index=list(range(ITEMS)), **columns)
    got = figures(found.scores, found.items)
    found.metrics = {**found.metrics, "adr": got.adr, "recovered": got.recovered, "agreement": 0.5, "kl": 1.0}
    found.intervals, found.domains = {"recovered": got.interval}, got.domains
    found.price = {"utility": got.utility, "secured_parameters": 1000 * found.defense.secured_fraction}
    found.price["secured_megabytes"] = 100 * found.defense.secured_fraction
    if found.base:  # The base only guesses, so both figures are the same.
        for task in TASKS:
            found.scores[task].base, found.items[task].base = CHANCE, answers(0)
        found.tuning = Tuning(basis="scores", rows=list(TASKS))
        share, interval = tuning_recovered(found.tuning, found.items, exact=False)
        found.price["tuning_utility"] = tuning_utility(found.tuning, found.items)
        found.metrics["tuning_recovered"], found.intervals["tuning_recovered"] = share, interval
    found.warnings = warnings.score_warnings(found)
    if half_at:
        spent = {"query_tokens": round(half_at / 5e7), "flops": half_at, "n": 20, "interval": None}
        point = {"label": "10%", "brief": True, "metrics": {"recovered": 0.55, "adr": 0.6, "agreement": 0.4, "kl": 2}}
        found = bench.Record.model_validate({**found.model_dump(), "milestones": [{**point, **spent}]})
    return found


def run_of(flops, tokens=1e6, steps=100, cap=None, token_cap=None):
    """The fields of a run that spent this much. Its FLOP cap is by default what it spent."""
    cost = {"flops": flops, "query_tokens": round(tokens), "steps": steps}
    return {"budget": {"flops": cap or flops, "query_tokens": token_cap}, "cost": cost, "parameters": 7_000_000_000}


def row(defense, strongest, recovered, *, without=(), half_at=None, **fields):
    """Every standard attack, of which all but one recover nothing or don't apply."""
    others = [name for name in (BASE if "base" in fields else PRIVATE).attacks if name not in (strongest, *without)]
    status = {"taylor-invert": "not_applicable"}
    rest = [record(defense, name, status=status.get(name, "ok"), **fields) for name in others]
    return [*rest, record(defense, strongest, recovered, half_at=half_at, **fields)]
