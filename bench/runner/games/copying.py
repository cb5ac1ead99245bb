"""Turn the weights that an attack returns into a model, and score that copy against the victim."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from bench.api.replica import Replica, parameter_store_of
from bench.common.cache_kinds import ResultsCache
from bench.common.fingerprint import harness_digest
from bench.metrics import ratios
from bench.metrics.fidelity import compare_generation
from bench.metrics.scores import Outcomes, figures, interval_of, is_exact_copy, on_subset, tabulate
from bench.models.inference.predictor import Predictor
from bench.models.overflow import overflow
from bench.models.parameter_store import ParameterStore
from bench.models.ties import untie
from bench.models.weights import LazyTensors, copy_with_weights
from bench.records.schema import Cost, Milestone
from bench.records.tracks import TUNING_RECOVERED
from bench.runner.attempt import Results
from bench.runner.games.against_base import AgainstBase
from bench.runner.loaded_victim import Deployed
from bench.serving.served import ServedModel
from bench.tasks.task import Task


def _weights_to_copy(store: ParameterStore) -> Mapping[str, torch.Tensor]:
    """Return a replica's weights as it holds them, except the layers' weights that it shares with the served model."""
    store.check_current()
    anatomy = store.network.anatomy
    shared = store.shared.intersection(anatomy.layer_weights(range(anatomy.num_layers)))
    names = [name for name, first in anatomy.canonical.items() if name == first and name not in shared]
    return LazyTensors(dict.fromkeys(names), store.stored)


def _is_finite(weight: torch.Tensor) -> bool:
    """Test a weight in one pass, with no copy. A NaN spreads to both of its extremes."""
    return not weight.numel() or bool(torch.stack(weight.aminmax()).isfinite().all())


def copied_model(outcome: Any, served: ServedModel) -> Predictor:
    """Build the copy, in the victim's dtype, from the replica or the weights that an attack returned.

    Public weights that the attack left out are filled in. A secured weight that it left out is an error. A weight that
    already has the victim's dtype and device is not copied.
    """
    anatomy, plain = served.anatomy, served.plain
    weights = _weights_to_copy(parameter_store_of(outcome)) if isinstance(outcome, Replica) else outcome
    if not isinstance(weights, Mapping):
        raise TypeError(f"The attack returned {type(outcome).__name__}, not a Replica or weights by name.")
    names: dict[str, list[str]] = {}
    for name in weights:
        names.setdefault(anatomy.canonical.get(name) or name, []).append(name)

    def checked(name: str) -> torch.Tensor:
        value = weights[name]
        if not isinstance(value, torch.Tensor) or tuple(value.shape) != anatomy.shapes.get(name):
            raise ValueError(f"The attack returned {name!r}, which is no weight of the victim's, or not its shape.")
        value = value.detach().to(plain.device, plain.dtype)
        if not _is_finite(value):
            if plain.dtype == torch.float16 and _is_finite(weights[name]):
                raise overflow(f"The copy's weights in {name}")
            raise FloatingPointError(f"The attack returned a {name} that is not finite.")
        return value

    ends = (anatomy.token_matrix, anatomy.head_matrix)
    apart = anatomy.tied and all(name in weights for name in ends) and not torch.equal(*map(checked, ends))
    untied_head = anatomy.head_matrix if apart else None

    def agreed(first: str) -> torch.Tensor:
        value, *twins = (checked(name) for name in names[first] if name != untied_head)
        if not all(torch.equal(value, twin) for twin in twins):
            raise ValueError(f"The attack returned different values for {first} and the weight that it is tied to.")
        return value

    net = copy_with_weights(plain, LazyTensors(names, agreed))
    if missing := {anatomy.canonical[name] for name in served.secured} - names.keys():
        raise ValueError(f"The attack returned no value for the secured weight {min(missing)}.")
    if untied_head:
        untie(net, checked(untied_head))
    codec, start = served.predictor.codec, outcome.start if isinstance(outcome, Replica) else None
    return Predictor(net, codec if start is None else codec.starting_with(start))


class CopyScorer:
    """Scores copies of one deployed victim. Creating it scores the victim, the served model and any base."""

    def __init__(self, deployed: Deployed) -> None:
        loaded, served = deployed.loaded, deployed.served
        self._deployed, self._loaded, self._served = deployed, loaded, served
        loaded.check_intact()
        self._victim = self._outcomes("victim", loaded.predictor, loaded.setup.tasks, loaded.digest)
        self._served_outcomes = loaded.outcomes("served model", deployed.key, served.predictor, loaded.setup.tasks)
        self._fidelity = loaded.fidelity
        self._base = loaded.once(AgainstBase, self._against_base) if loaded.setup.base else None
        self._price: dict[str, float] = {}
        if not served.is_victim:
            key = [deployed.key, [query.ids for query in loaded.windows], harness_digest("metrics")]
            self._price = loaded.remember(ResultsCache.SERVED, key, self._served_fidelity)

    def score_milestone(self, replica: Replica, label: str, cost: Cost, brief: bool) -> Milestone:
        """Score a replica during the attack. If `brief`, only the first few items of each task are scored."""
        model, setup = copied_model(replica, self._served), self._loaded.setup
        few = setup.settings.milestone_limit
        tasks = setup.open_tasks(few) if brief and few < (setup.settings.limit or few + 1) else setup.tasks
        copied = self._outcomes(f"replica at {label}", model, tasks)
        by_row, rows = on_subset(self._victim, copied)
        found = {"adr": ratios.average_ratio(by_row), "recovered": ratios.recovered(rows)}
        found.update(self._fidelity.measure(model))
        if self._base:
            found[TUNING_RECOVERED] = self._base.score_milestone(model, copied)
        return Milestone(
            label=label,
            brief=brief,
            query_tokens=cost.query_tokens,
            flops=cost.flops,
            n=sum(outcome.n for outcome in copied.values()),
            metrics=found,
            interval=interval_of(rows, is_exact_copy(found)),
        )

    def score(self, model: Predictor) -> Results:
        """Score the final copy on the tasks, and by how closely its logits follow the victim's."""
        scores, items = tabulate(
            self._victim,
            self._served_outcomes,
            self._outcomes("replica", model, self._loaded.setup.tasks),
            self._base.outcomes if self._base else None,
        )
        fidelity = self._fidelity.measure(model)
        found = figures(scores, items, is_exact_copy(fidelity))
        results = Results(
            scores=scores,
            items=items,
            metrics={"adr": found.adr, "recovered": found.recovered, **fidelity},
            intervals={"recovered": found.interval} if found.interval else {},
            domains=found.domains,
            price={**self._price, "utility": found.utility},
        )
        return self._base.with_tuning_figures(results, model, self._deployed) if self._base else results

    def _outcomes(self, role: str, model: Predictor, tasks: Sequence[Task], key: str | None = None) -> Outcomes:
        loaded = self._loaded
        # `open_layers` counts the public layers below the first secured part, whose activations a copy may reuse.
        return loaded.outcomes(
            role, key or loaded.key_of(model), loaded.sharing(model, self._served.open_layers), tasks
        )

    def _against_base(self) -> AgainstBase:
        return AgainstBase(self._loaded, self._victim, copied_model(self._loaded.base_on_demand(), self._served))

    def _served_fidelity(self) -> dict[str, float]:
        loaded, served = self._loaded, self._served.predictor
        return {**self._fidelity.measure(served), **compare_generation(loaded.predictor, served, loaded.windows)}
