"""Checks that refuse a run before any long work starts."""

import math
from functools import lru_cache

from bench.api.budget import MIN_STEPS
from bench.api.needs import Need
from bench.api.workload import Sizes
from bench.errors import InputError
from bench.models.loading.networks import load_codec, load_config, load_skeleton, skeleton_of
from bench.models.loading.source import ModelSource
from bench.runner.cells import Cell
from bench.runner.corpus import Corpus
from bench.runner.fit.memory import outlook_of
from bench.runner.games.choice import rules_of
from bench.runner.model_setup import Setup


def check_cell(cell: Cell, corpus: Corpus, shards: int) -> None:
    rules, outlook = rules_of(cell), outlook_of(cell, corpus)
    rules.check(shards)
    outlook.outline  # noqa: B018  A defense refuses here a parameter that doesn't fit the model.
    if rules.makes_copy and not cell.auto:  # `auto` may never come to it, so it is checked when its turn comes.
        check_budget(cell, corpus)
    if rules.makes_copy or Need.BASE in cell.attack.needs:
        check_base(cell.setup)


def check_budget(cell: Cell, corpus: Corpus) -> None:
    setup, budget, outlook = cell.setup, cell.budget, outlook_of(cell, corpus)
    sketch = outlook.sketch
    flops = budget.flops or math.inf
    passes = flops / setup.shape.model_flops, flops / setup.shape.layer_flops
    sizes = Sizes(outlook.queries, sketch.query_length, *passes, sketch)
    by_tokens, by_flops = cell.attack.steps(sizes) or (math.inf, math.inf)
    if min(by_tokens, by_flops) >= MIN_STEPS:
        return
    factor = 1.25 * MIN_STEPS / min(by_tokens, by_flops)
    if by_flops < by_tokens:
        fix = f"Raise --flops to {(setup.budget.flops or 0) * factor:.2g}"
    elif budget.query_tokens and sketch.tokens + setup.query_length >= budget.query_tokens:
        fix = f"Raise --query-tokens to {math.ceil((setup.budget.query_tokens or 0) * factor)}"
    else:
        fix = f"Give --queries more rows than the {outlook.queries} it leaves for training"
    raise InputError(
        f"{cell.labels[1]} would get about {int(min(by_tokens, by_flops))} training steps. Under {MIN_STEPS}, an "
        f"attack makes any defense look safe. {fix}, or lower the attack's batch."
    )


@lru_cache(maxsize=1)
def check_base(setup: Setup) -> None:
    if setup.base is None or setup.base == setup.source.adapts:
        return
    victim_net, config = load_skeleton(setup.source), load_config(setup.base)
    tuned, original = victim_net.config.get_text_config(), config.get_text_config()
    if tuned.vocab_size != original.vocab_size and _shares_tokens(setup.source, setup.base):
        original.vocab_size = tuned.vocab_size
    victim, base = (
        {name: weight.shape for name, weight in net.named_parameters(remove_duplicate=False)}
        for net in (victim_net, skeleton_of(config))
    )
    if victim != base:
        raise InputError(
            f"{setup.base.name} and {setup.source.name} have different weights or shapes. "
            "Give --base the model that the victim was tuned from."
        )


def _shares_tokens(victim: ModelSource, base: ModelSource) -> bool:
    """Whether the victim's vocabulary is the base's, perhaps with tokens added."""
    tuned, original = (load_codec(source, chat=False).tokenizer.get_vocab() for source in (victim, base))
    return original.items() <= tuned.items()
