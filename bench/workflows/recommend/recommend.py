"""`bench recommend`: attacks the defenses that fit the vendor's enclave, and chooses one that held."""

from __future__ import annotations

import logging
import math
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from bench.api.budget import Budget
from bench.api.registry import Registry
from bench.common.errors import InputError
from bench.common.files import DEFAULT_RESULTS
from bench.metrics.comparison import LOWER_REFERENCE
from bench.ranking.choose import Candidate, best_so_far, choose
from bench.ranking.notes import caveats
from bench.ranking.threat import Threat, ThreatSpec, parse_threat
from bench.records.schema import Record
from bench.records.store import Store
from bench.records.tracks import BASE, PRIVATE, TrackName
from bench.runner.callbacks import Callbacks, Observer
from bench.runner.executors.choice import ExecutorName
from bench.runner.model_setup import ModelSetup
from bench.runner.specs import format_value
from bench.runner.standalone import load_victim
from bench.workflows.findings import findings, known_breaks
from bench.workflows.recommend.options import Option, options
from bench.workflows.run import run

log = logging.getLogger(__name__)

_EXPORT_FLAGS = ("model", "base", "queries", "columns", "profile", "dtype")
_EXPORT_SETTINGS = ("eval_data", "tasks", "limit", "query_length", "prose")
"""The settings that decide which text a defense calibrates on."""
_ONLY_PUBLISHED = "Of the defenses that don't fit, only published ones were weighed. A larger --enclave-mb tries more."


class Recommendation(BaseModel):
    model: str
    base: str | None
    track: TrackName
    enclave_megabytes: float
    budget: Budget
    threat: Threat
    choice: str | None
    """The best candidate that held against the threat."""
    best_so_far: str | None
    """The best candidate with the verdict `open`. It needs more testing before it is shipped."""
    candidates: list[Candidate]
    """The candidates that fit the enclave, the smallest first."""
    least: Candidate | None
    """If every candidate has a known break, the smallest larger defense that has none."""
    floor: Candidate | None
    """The defense that secures every weight, if that was tried."""
    export: str | None
    """The command that ships the choice."""
    notes: list[str]
    records: list[Record] = Field(exclude=True, repr=False)

    def named(self, defense: str | None) -> Candidate | None:
        return next((candidate for candidate in self.candidates if candidate.defense == defense), None)

    @property
    def shown(self) -> list[Candidate]:
        """The candidates, and the larger defenses that the answer speaks of."""
        everything = (*self.candidates, *filter(None, (self.least, self.floor)))
        return list({candidate.defense: candidate for candidate in everything}.values())


def recommend(
    model: str | Path,
    enclave_mb: float,
    *,
    out: str | Path = "results",
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    force: bool = False,
    threat: ThreatSpec = (),
    executor: ExecutorName = "local",
    shards: int = 1,
    observers: Sequence[Observer] = (),
    **settings: Any,
) -> Recommendation:
    """Attack with `auto` every defense that fits an enclave of `enclave_mb` megabytes, and choose one that held.

    `settings` are those of `run`. Stored cells are reused, and so are published ones of the same model and budget.
    Every stored or published run on the model counts for a verdict. `threat` is what the customer can spend, as in
    `"10min"` or `["1h", "10M"]`. It changes the verdicts, and never what is run.
    """
    if not 0 <= enclave_mb < math.inf:
        raise InputError(
            f"--enclave-mb can't be {enclave_mb}. Give the megabytes that your enclave holds, such as 128."
        )
    means = parse_threat(threat)
    given, plugins, callbacks = {"model": str(model), **settings}, list(plugins), Callbacks(observers)
    callbacks.emit("opened")
    try:
        loaded, _ = load_victim(
            given, Store(out, refresh=force), callbacks, data_dir=data_dir, scores=True, calibrates=True
        )
        setup, known = loaded.setup, options(loaded, Registry(plugins), enclave_mb)
        kept = loaded if (executor, shards) == ("local", 1) else None  # Ranks and Ray's workers load their own.
        del loaded
    finally:
        callbacks.emit("closed")
    given["profile"], records = setup.settings.profile, list[Record]()

    def attack(some: Sequence[Option]) -> list[Candidate]:
        records.extend(record for option in some for record in option.published)
        if defenses := [option.defense for option in some if not option.published]:
            places: dict[str, Any] = {"out": out, "data_dir": data_dir, "plugins": plugins, "force": force}
            places.update(executor=executor, shards=shards, observers=observers, _loaded=kept)
            records.extend(run(defenses, "auto", **places, **given))
        return _judged(some, records, out, threat)

    fitting, larger = ([o for o in known if (o.megabytes <= enclave_mb) == fits] for fits in (True, False))
    _tell_plan(fitting, enclave_mb)
    candidates = attack(fitting)
    choice, best = choose(candidates), best_so_far(candidates)
    some_survive = any(candidate.survives for candidate in candidates)
    # For a model that the leaderboard knows, hours of attacks on what doesn't even fit would add little.
    on_record = not some_survive and any(option.published for option in larger if option.label == LOWER_REFERENCE)
    tried = [] if some_survive else _until_one_survives([o for o in larger if o.published or not on_record], attack)
    return Recommendation(
        model=setup.source.name,
        base=setup.base and setup.base.name,
        track=(BASE if setup.base else PRIVATE).name,
        enclave_megabytes=enclave_mb,
        budget=setup.budget,
        threat=means,
        choice=choice and choice.defense,
        best_so_far=best and best.defense,
        candidates=candidates,
        least=min((c for c in tried if c.survives), key=lambda c: c.secured_megabytes, default=None),
        floor=next((c for c in [*candidates, *tried] if c.defense == LOWER_REFERENCE), None),
        export=choice and _export(choice, setup, given, plugins, {"data-dir": data_dir, "enclave-mb": enclave_mb}, out),
        notes=[_ONLY_PUBLISHED] * on_record + _other_tracks(choice or best, records, out, means) + caveats(records),
        records=records,
    )


def _tell_plan(fitting: Sequence[Option], megabytes: float) -> None:
    log.info("Defenses that fit %g MB: %d. They are tried in this order.", megabytes, len(fitting))
    for option in fitting:
        log.info("  %s, %.4g MB%s", option.label, option.megabytes, ", from published records" * bool(option.published))


def _judged(some: Sequence[Option], records: Sequence[Record], out: str | Path, threat: ThreatSpec) -> list[Candidate]:
    """Judge the options on the tasks of `records`. A stored run on other tasks can break one, but not clear it."""
    rows = findings(records, out, threat=threat).overview.rows
    cells = {row.defense: next(filter(None, row.cells)) for row in rows}
    return [
        Candidate(defense=o.label, secured_megabytes=o.megabytes, published=bool(o.published)).judged(
            cells.get(o.label)
        )
        for o in some
    ]


def _other_tracks(best: Candidate | None, records: Sequence[Record], out: str | Path, threat: Threat) -> list[str]:
    """A note for each stored break of the best candidate that needs a base, where this run names none."""
    record = next((record for record in records if best and record.defense.label == best.defense), None)
    if record is None:
        return []
    breaks = known_breaks(record.provenance.model_digest, record.defense, record.profile, out, threat)
    return [
        f"{result.attack} breaks {record.defense.label} for a customer who has {base}. If yours does, add --base."
        for base, result in {result.records[0].base: result for result in breaks}.items()
        if base and not record.base
    ]


def _until_one_survives(
    larger: Sequence[Option], attack: Callable[[Sequence[Option]], list[Candidate]]
) -> list[Candidate]:
    """Attack larger defenses until one survives. `fully-secured` is first: if it fails, no enclave is large enough."""
    log.info("Each of those is broken or can't be used. Larger enclaves are tried next.")
    tried = attack([option for option in larger if option.label == LOWER_REFERENCE])
    if not (tried and tried[0].survives):
        return tried
    for option in (option for option in larger if option.label != LOWER_REFERENCE):
        tried += attack([option])
        if tried[-1].survives:
            break
    return tried


def _export(
    choice: Candidate,
    setup: ModelSetup,
    given: dict[str, Any],
    plugins: Sequence[str | Path],
    more_flags: dict[str, Any],
    results: str | Path,
) -> str:
    values = {name: value for name, value in setup.settings if name in given and value}
    flags = {**{name: values.get(name) for name in _EXPORT_FLAGS}, "defense": choice.defense, **more_flags}
    words = [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]
    words += [] if Path(results) == DEFAULT_RESULTS else ["--results", str(results)]
    words += ["--chat-template"] * setup.settings.chat_template
    words += [word for n in _EXPORT_SETTINGS if n in values for word in ("--set", f"{n}={format_value(values[n])}")]
    words += [word for file in plugins for word in ("--plugin", str(file))]
    return shlex.join(["bench", "export", *words, "--out", "shipment"])
