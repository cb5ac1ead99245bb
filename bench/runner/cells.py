"""Define a cell, and expand a run's settings into its cells."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from bench.api.budget import Budget
from bench.api.needs import Need
from bench.api.plugin import Attack, Defense
from bench.api.registry import Registry
from bench.common import distributed
from bench.common.errors import DataUnavailable, InputError, unknown_name
from bench.common.fingerprint import harness_digest
from bench.common.hashing import digest
from bench.data.hub import HubFault
from bench.data.queries import QuerySet
from bench.models.loading.source import ModelSource
from bench.models.size import Shape
from bench.records.conditions import SCORING_VERSION, Conditions
from bench.records.schema import QueryUse
from bench.records.tracks import AUTO_STOP, BASE, PRIVATE
from bench.runner.budgets import ladder, query_supply, size
from bench.runner.model_setup import ModelSetup, budget_of, budgets_of
from bench.runner.plugin_code import source_digest
from bench.runner.refusals import Refusals
from bench.runner.settings import (
    DEFAULT_PROFILE,
    FALLBACK_PROFILE,
    Settings,
    as_list,
    override,
    profile_defaults,
    profile_value,
    resolve_settings,
)
from bench.runner.specs import create_all, identity, is_all, is_auto, label

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_CELLS = 10_000


@dataclass(frozen=True, eq=False)
class Cell:
    """One attack against one defense, on one model, with one seed. Running it gives one record."""

    setup: ModelSetup
    defense: Defense
    attack: Attack
    seed: int
    matrix: str | None = None
    """The name of the run that this cell is part of. It doesn't affect the cell's id."""
    auto: bool = False
    """Whether only `--attack auto` asked for this cell, so that earlier results can make it needless."""
    given_budget: Budget | None = None
    """The value of `--budget`, or the rung, at which the cell runs. None means the profile's budget."""
    rung: int = 0
    """The cell's place on the ladder of `--attack auto`, from 0. It is also 0 for an attack that was named."""
    enough: float = AUTO_STOP
    """On the first rung, a cell of `auto` is needless once an earlier attack has recovered this share."""

    @cached_property
    def labels(self) -> tuple[str, str]:
        """The defense's and the attack's names, each with the parameters that differ from the profile's defaults.

        A config's defaults are ignored here, so that a label always means the same parameters.
        """
        defaults = profile_defaults(self.setup.settings.profile)
        return label(self.defense, defaults), label(self.attack, defaults)

    @property
    def run_budget(self) -> Budget:
        """The budget that the run gives this cell, before the attack's `budget_factor`."""
        return self.given_budget or self.setup.budget

    @cached_property
    def budget(self) -> Budget:
        """The run's budget, times the attack's `budget_factor`."""
        return self.run_budget.scaled(self.attack.budget_factor())

    @cached_property
    def settings(self) -> Settings:
        """The settings of a run of this cell alone, in which its two caps stand in for `budget`."""
        caps = {} if self.run_budget == self.setup.budget else self.run_budget.model_dump()
        return self.setup.settings.model_copy(update={"budget": [], **caps})

    @property
    def query_supply(self) -> int | None:
        """The most tokens of the run's queries that the attack is handed. None means all of them."""
        return query_supply(self.budget, self.setup.shape)

    @property
    def checkpoint_folder(self) -> Path:
        """The folder of the attack's checkpoints.

        It differs with the code, the precision and the number of shards, and for each run with `--force`.
        """
        store = self.setup.store
        return store.checkpoints(self.id) / digest(
            self.code, self.setup.autocast, distributed.world_size(), store.refresh
        )

    @property
    def query_sets(self) -> list[QuerySet]:
        """The run's queries, followed by the attack's `mixes`."""
        return [self.setup.queries, *self.mixes.values()]

    @cached_property
    def mixes(self) -> dict[str, QuerySet]:
        """The further query sets that the attack asks for, by name."""
        return {name: self.setup.open_mix(name) for name in self.attack.mixes()}

    @cached_property
    def models(self) -> dict[str, ModelSource]:
        """The further models that the attack asks for, by name."""
        return {name: self.setup.find(name) for name in self.attack.inputs().models}

    @cached_property
    def inputs(self) -> list[str]:
        """A hash of each dataset, file and model that the attack reads. Raises `InputError` if one is missing."""
        named = self.attack.inputs()
        found = [self.setup.data.digest(*dataset) for dataset in named.datasets]
        for path in (Path(file).expanduser() for file in named.files):
            if not path.is_file():
                raise InputError(f"There is no file {path}, which {self.attack.name} is to read. Check the path.")
            found.append(self.setup.file_digest(path))
        return found + [model.digest for model in self.models.values()]

    @property
    def private(self) -> bool:
        """Whether the cell uses a local model or the user's own files, so that nothing is uploaded unasked."""
        return bool(self.setup.private or self.attack.inputs().files or any(mix.own for mix in self.mixes.values()))

    @property
    def conditions(self) -> Conditions:
        setup, settings = self.setup, self.setup.settings
        return Conditions(
            model_digest=setup.source.digest,
            dtype=setup.dtype,
            budget=self.budget,
            mix=setup.queries.name,
            mix_digest=setup.queries.digest(),
            **settings.model_dump(include={"profile", "query_length", "prose", "fidelity_tokens", "chat_template"}),
        )

    @cached_property
    def conditions_digest(self) -> str:
        """A hash of the model, the budget and the exact files that are scored."""
        setup, settings = self.setup, self.setup.settings
        return digest(
            [setup.source.digest, settings.profile, self.budget.model_dump(), setup.dtype, SCORING_VERSION],
            [setup.queries.digest() if setup.queries.own else setup.queries.name, setup.query_length],
            [setup.scored, settings.fidelity_tokens, settings.chat_template],
        )

    @cached_property
    def id(self) -> str:
        """A hash of all the settings and data that the cell's result depends on."""
        return self.id_against(identity(self.defense))

    def id_against(self, defense: object) -> str:
        """Return the hash that `id` would be if `defense` stood for this cell's defense."""
        setup, settings, base = self.setup, self.setup.settings, self.setup.base
        # The data is hashed first, while other threads hash the model's files.
        data = [setup.queries.digest(), setup.calibration_prose, [mix.digest() for mix in self.mixes.values()]]
        return digest(
            [self.conditions_digest, defense, identity(self.attack), self.seed],
            data,
            [settings.milestones, settings.milestone_limit],
            # An adapter's own hash covers its base.
            base.digest if base and (base != setup.source.adapter_base or Need.BASE in self.attack.needs) else None,
            *self.inputs,
            *_unless_the_profiles(settings, "full_training"),
        )

    @cached_property
    def code(self) -> str:
        """A hash of the harness's and the two plugins' source. A stored record is reused only if this matches."""
        harness = harness_digest("runner")
        return digest(harness, source_digest(self.defense), source_digest(self.attack))


def _unless_the_profiles(settings: Settings, name: str) -> list[object]:
    """Return a setting's name and value, or nothing if the profile's name already implies that value."""
    usual = profile_value(settings.profile, name)
    return [] if getattr(settings, name) == usual else [name, getattr(settings, name)]


def describe_queries(mix: QuerySet, overlap_removed: int = 0) -> QueryUse:
    """Describe a query set for a record. `overlap_removed` counts its samples that were also evaluation items."""
    return QueryUse(
        name=mix.name,
        digest=mix.digest(),
        composition=mix.composition(),
        missing=mix.missing(),
        overlap_removed=overlap_removed,
    )


def build_cells(
    config: Mapping[str, Any],
    flags: Mapping[str, Any],
    registry: Registry,
    open_setup: Callable[[Settings], ModelSetup],
    name: str = "matrix",
    refusals: Refusals | None = None,
) -> list[Cell]:
    """Return the cells that a config and flags ask for, ordered by model, by budget and then by deployment."""
    models, cells = list(choices(config, flags, registry)), []
    for chosen in models:  # A mistake in the settings stops everything.
        plugins_of(chosen, registry, resolve_settings(chosen, str(chosen.get("profile") or DEFAULT_PROFILE)))
    for chosen in models:
        with refusals.of(str(chosen.get("model"))) if refusals else nullcontext():
            cells += cells_of(chosen, registry, open_setup)
    distinct = {cell.id: cell for cell in cells}
    matrix = f"{name}-{digest(sorted(distinct))[:8]}"
    return [replace(cell, matrix=matrix) for cell in distinct.values()]


def cells_of(chosen: Mapping[str, Any], registry: Registry, open_setup: Callable[[Settings], ModelSetup]) -> list[Cell]:
    """Return one model's cells, given its settings from `choices`."""
    return with_fallback(chosen, lambda settings: cross(chosen, registry, open_setup(settings)))


def choices(config: Mapping[str, Any], flags: Mapping[str, Any], registry: Registry) -> Iterator[dict[str, Any]]:
    """Yield each model's settings: the config's, overridden by the model's own settings and then by the flags."""
    entries = config.get("models") or [{}]
    if "model" in flags:
        entries = [entry for entry in entries if _same_model(entry.get("model"), flags["model"])] or [{}]
    for entry in entries:
        chosen = override(config, entry, flags)
        for plugin in chosen["defaults"]:
            if plugin not in (known := {*registry.defenses.names, *registry.attacks.names}):
                raise InputError(f"In `defaults`: {unknown_name('plugin', plugin, known)}")
            if (canonical := registry.find(plugin).name) != plugin:
                raise InputError(f"In `defaults`, call {plugin} by its own name, {canonical}.")
        yield chosen


def _same_model(one: object, other: object) -> bool:
    """Return whether two model names are equal, or are paths to the same folder."""
    return Path(str(one)).expanduser().resolve() == Path(str(other)).expanduser().resolve()


def with_fallback(chosen: Mapping[str, Any], attempt: Callable[[Settings], T]) -> T:
    """Call `attempt` with the settings of the chosen profile, and return its result.

    If no profile was named and the default one lacks a dataset, try again with the profile that needs none.
    """
    try:
        return attempt(resolve_settings(chosen, str(chosen.get("profile") or DEFAULT_PROFILE)))
    except DataUnavailable as error:
        if chosen.get("profile"):
            raise
        result = attempt(resolve_settings(chosen, FALLBACK_PROFILE))
        log.warning("Using the `%s` profile, which needs no dataset: %s", FALLBACK_PROFILE, error)
        return result


def _can_run(cell: Cell) -> bool:
    cell.conditions_digest  # noqa: B018  Data that every cell lacks is an error, or a reason for another profile.
    try:
        return cell.inputs is not None
    except HubFault:
        raise
    except InputError as error:
        log.warning("`all` leaves out the attack %r: %s", cell.attack.name, error)
        return False


def plugins_of(
    chosen: Mapping[str, Any], registry: Registry, settings: Settings, has_base: bool = False
) -> tuple[list[Defense], list[Attack]]:
    """Create one model's defenses and attacks, expanding `auto` to the standard attacks of the model's track."""
    standard = _standard(settings, has_base)
    specs = [one for spec in as_list(chosen.get("attacks")) for one in (standard if is_auto(spec) else [spec])]
    defenses = create_all(registry.defenses, as_list(chosen.get("defenses")), settings.defaults)
    attacks = create_all(registry.attacks, specs, settings.defaults)
    if not defenses or not attacks:
        raise InputError("Name a --defense and an --attack, or a --config that does. `bench list` shows them all.")
    _check_size(len(defenses) * len(attacks) * len(settings.seeds))
    return defenses, attacks


def _check_size(count: int) -> None:
    if count > MAX_CELLS:
        raise InputError(f"This matrix has {count:,} cells, over the limit of {MAX_CELLS:,} a model. Split it.")


class AttackAtBudget(NamedTuple):
    """One attack at one budget, which a run crosses with its defenses and seeds. The fields are those of `Cell`."""

    attack: Attack
    auto: bool
    budget: Budget
    rung: int


def attacks_at_budgets(
    attacks: Sequence[Attack],
    specs: Sequence[Any],
    registry: Registry,
    settings: Settings,
    shape: Shape,
    has_base: bool,
) -> list[AttackAtBudget]:
    """Pair each of the `attacks` that `specs` name with its budgets, the smallest budget first.

    A named attack runs at each `--budget`. Those of `auto` are listed on every rung, though above the first
    only the ones that scale are sure to be wanted: `needless_cells` says which are not.
    """
    named = create_all(registry.attacks, [spec for spec in specs if not is_auto(spec)], settings.defaults)
    standard = _standard(settings, has_base) if any(map(is_auto, specs)) else []
    climbing, budgets = create_all(registry.attacks, standard, settings.defaults), budgets_of(settings, shape)
    rungs, found = ladder(budget_of(settings, shape), budgets), []
    for attack in attacks:
        asked = budgets if attack in named else []
        found += [AttackAtBudget(attack, False, budget, 0) for budget in asked]
        reached = rungs if attack in climbing else []
        found += [
            AttackAtBudget(attack, True, budget, rung) for rung, budget in enumerate(reached) if budget not in asked
        ]
    return sorted(found, key=lambda one: size(one.budget))


def in_order(
    defenses: Sequence[Defense], seeds: Sequence[int], attacks: Iterable[AttackAtBudget]
) -> Iterator[tuple[Defense, int, AttackAtBudget]]:
    """Cross the defenses, seeds and attacks in the order in which they run: by budget, and then by deployment.

    On a higher rung an attack runs with every seed before the next attack, which a break would make needless.
    """
    for _, together in groupby(attacks, lambda one: (one.budget, one.attack.name if one.rung else None)):
        yield from product(defenses, seeds, list(together))


def _standard(settings: Settings, has_base: bool) -> list[str]:
    return (BASE if has_base or settings.base else PRIVATE).attacks


def cross(chosen: Mapping[str, Any], registry: Registry, setup: ModelSetup) -> list[Cell]:
    """Return a cell for each of the chosen defenses and attacks, at each of the setup's seeds and budgets."""
    settings, specs = setup.settings, as_list(chosen.get("attacks"))
    defenses, attacks = plugins_of(chosen, registry, settings, bool(setup.base))
    named = create_all(registry.attacks, [s for s in specs if not (is_all(s) or is_auto(s))], settings.defaults)
    attacks = [attack for attack in attacks if attack in named or _can_run(Cell(setup, defenses[0], attack, 0))]
    setup.check_columns(file for attack in attacks for file in [*attack.mixes(), *attack.inputs().files])
    paired = attacks_at_budgets(attacks, specs, registry, settings, setup.shape, bool(setup.base))
    _check_size(len(defenses) * len(paired) * len(settings.seeds))
    cells = [
        Cell(setup, defense, one.attack, seed, auto=one.auto, given_budget=one.budget, rung=one.rung)
        for defense, seed, one in in_order(defenses, settings.seeds, paired)
    ]
    # Hashing the inputs finds all the data, so any that is missing is reported now.
    return list({cell.id: cell for cell in cells}.values())
