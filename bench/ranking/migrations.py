"""Reading records of earlier formats beside today's. Their files stay as they are.

Format 1 grouped records by the bytes of their data, and gave an interval no width where all items agreed. Formats 1
and 2 didn't say whether a defense changes its output. Format 2 counted a tuning from a base that is below chance.
"""

from collections.abc import Sequence
from typing import Any

from bench.common.hashing import digest
from bench.metrics import warnings
from bench.metrics.gain import gain_of
from bench.metrics.scores import figures, is_exact_copy
from bench.metrics.tuning import tuning_on_scores, tuning_recovered, tuning_utility
from bench.records.built_in import built_in
from bench.records.conditions import Conditions
from bench.records.grouping import grouped
from bench.records.schema import COPY, CUSTOMIZE, PluginUse, Record
from bench.records.tracks import KL_CLOSED, TUNING_RECOVERED
from bench.tasks.lm_eval.papers import find_benchmark

_USUAL = {"query_length": 512, "prose": "wikitext", "fidelity_tokens": 4096, "chat_template": False}
_PROFILES: dict[str, dict[str, Any]] = {
    "nightly": {"prose": "nightly-text", "fidelity_tokens": 768},
    "offline": {"prose": "python-text"},
    "paper": {"fidelity_tokens": 65_536},
}
"""As they were in format 1, whose records hold only the settings that differ from them."""
_BUILT_IN = {
    *(
        "none",
        "fully-secured",
        "darknetz",
        "sap-dp",
        "solid",
        "layers",
        "taylormlp",
        "untrained",
        "ft-all",
        "ft-closed",
    ),
    *("ft-tuned", "sem", "sem-tuned", "distill", "base-init", "taylor-invert", "mia", "aia", "prompt-injection"),
}


def is_namesake(record: Record, use: PluginUse) -> bool:
    """Whether it was someone's own plugin, whose name a built-in one has taken since."""
    taken = built_in("defenses").keys() | built_in("attacks").keys()
    return record.schema_version == 1 and use.name in taken - _BUILT_IN


def regrouped(records: Sequence[Record]) -> list[Record]:
    """Each in the group that it would have if it were made today.

    Only scores show what a model was asked, so a cell that has none follows one that was scored on the same files.
    """
    records = _with_what_peers_know([with_current_tuning(_with_output(record)) for record in records])
    found = [record.model_copy(update={"group": _group(record)}) if _is_old(record) else record for record in records]
    if not any(map(_awaits_scores, found)):
        return found
    scored = {_files(record): record.group for record in found if record.scores and record.queries}
    return [
        record.model_copy(update={"group": scored.get(_files(record), record.group)})
        if _awaits_scores(record)
        else record
        for record in found
    ]


def _with_output(record: Record) -> Record:
    """Fill in `changes_output`. A served model that differs from the victim with no release has a `Transform`."""
    if record.schema_version > 2 or "kl" not in record.price or record.defense.releases:
        return record
    return record.model_copy(update={"defense": record.defense.model_copy(update={"changes_output": True})})


def with_current_tuning(record: Record) -> Record:
    """Work `tuning_recovered` out again from the items, where format 2 counted it from a base that is below chance.

    If no row is left, the record is judged by `base_kl_closed`, since it has no KL on held-out text.
    """
    if record.schema_version > 2 or not record.tuning or record.tuning.basis != "scores":
        return record
    if (tuning := tuning_on_scores(record.scores, record.items)) == record.tuning:
        return record
    new = record.model_copy(deep=True, update={"tuning": tuning if tuning.rows else None})
    new.intervals.pop(TUNING_RECOVERED, None)
    new.metrics[TUNING_RECOVERED] = new.price["tuning_utility"] = None
    if tuning.rows:
        new.metrics[TUNING_RECOVERED], interval = tuning_recovered(tuning, new.items, is_exact_copy(new.metrics))
        new.intervals.update({TUNING_RECOVERED: interval} if interval else {})
        new.price["tuning_utility"] = tuning_utility(tuning, new.items)
    for milestone in new.milestones:  # They hold no items to count again.
        milestone.metrics[TUNING_RECOVERED] = None
    new.warnings += [code for code in warnings.of_scores(new) if code not in new.warnings]
    return new


def _with_what_peers_know(records: Sequence[Record]) -> list[Record]:
    """Format 1 only named a base, and compared a copy with it only where the attack began from it."""
    based = grouped((r for r in records if r.base), lambda r: (r.provenance.model_digest, r.base))

    def completed(record: Record) -> Record:
        if not record.base or record.provenance.base_digest:
            return record
        peers, metrics = based[record.provenance.model_digest, record.base], dict(record.metrics)
        digests = {peer.provenance.base_digest for peer in peers} - {None}
        known = {"base_digest": digests.pop()} if len(digests) == 1 else {}
        if metrics.get("kl") is not None and KL_CLOSED not in metrics:
            distances = (peer.metrics.get("base_kl") for peer in peers if _text(peer) == _text(record))
            if distance := next(filter(None, distances), None):
                metrics[KL_CLOSED] = 1 - (metrics["kl"] or 0) / distance
        return record.model_copy(update={"metrics": metrics, "provenance": record.provenance.model_copy(update=known)})

    return list(map(completed, records))


def _text(record: Record) -> object:
    """What its KL was measured on."""
    settings = {**_USUAL, **_PROFILES.get(record.profile, {}), **record.provenance.settings}
    return record.provenance.data.get("fidelity"), record.dtype, settings["fidelity_tokens"], settings["query_length"]


def as_private(records: Sequence[Record]) -> list[Record]:
    """As format 1 ranked them: by `recovered`, and without the attacks that need a base."""
    return [record.model_copy(update={"base": None}) for record in records if "base" not in record.attack.needs]


def with_current_intervals(record: Record) -> Record:
    """For a record whose items are known to be well formed."""
    if not (_is_old(record) and record.scores and any(low == high for low, high in record.intervals.values())):
        return record
    exact = is_exact_copy(record.metrics)
    if record.attack.game == CUSTOMIZE:
        return record.model_copy(update={"intervals": gain_of(record.scores, record.items, exact)[1]})
    interval = figures(record.scores, record.items, exact).interval
    return record.model_copy(update={"intervals": {"recovered": interval} if interval else {}})


def _is_old(record: Record) -> bool:
    return record.schema_version == 1 and bool(record.queries)


def _awaits_scores(record: Record) -> bool:
    return _is_old(record) and record.attack.game in (COPY, CUSTOMIZE) and not record.scores


def _conditions(record: Record) -> Conditions:
    settings = {**_USUAL, **_PROFILES.get(record.profile, {}), **record.provenance.settings}
    chosen: dict[str, Any] = {name: settings[name] for name in _USUAL}
    model, mix = record.provenance.model_digest, record.queries[0]
    base = record.base and (record.provenance.base_digest or record.base) if record.attack.game == COPY else None
    return Conditions(model, record.profile, record.dtype, record.budget, mix.name, mix.digest, **chosen, base=base)


def _files(record: Record) -> str:
    return _conditions(record).group([digest(record.provenance.data)])


def _group(record: Record) -> str:
    if _awaits_scores(record):
        return record.group
    tasks, items = record.provenance.data, set()
    for row, score in record.scores.items():
        if row in tasks and not find_benchmark(row):
            items.add(tasks[row])
        elif score.prompts not in tasks.values():  # Else it is a second row of a task that is counted already.
            items.add(digest(row, score.prompts, score.metric))
    return _conditions(record).group(items)
