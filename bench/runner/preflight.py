"""Checks that raise `InputError` for a run that can't work, before any long work starts."""

import logging
from functools import lru_cache

from bench.common.errors import InputError
from bench.models.loading.networks import has_tokenizer, load_codec, load_config, load_skeleton, skeleton_of
from bench.models.loading.source import ModelSource
from bench.runner.cells import Cell
from bench.runner.corpus import Corpus
from bench.runner.games.rules import rules_of
from bench.runner.model_setup import ModelSetup

log = logging.getLogger(__name__)


def check_cell(cell: Cell, corpus: Corpus, shards: int) -> None:
    """Raise `InputError` if the cell's shards, base model, queries or layer numbers are unusable."""
    if not cell.rung:  # A higher rung may never be reached, and its queries begin with those of the first.
        corpus.sizes(cell.query_supply)  # Reading the queries reports what is wrong with them.
    rules_of(cell).check(shards)
    check_base(cell.setup)  # A defense may read the base, whatever the attack.
    cell.defense.check_depth(cell.setup.shape.layers)


@lru_cache(maxsize=1)
def check_base(setup: ModelSetup) -> None:
    """Raise `InputError` if the base's shapes or token ids show that the victim wasn't tuned from it."""
    if setup.base is None:
        return
    if setup.base == setup.source.adapter_base:
        _check_tokens(setup.source, setup.base, "Merge the adapter, and give --model the result, with no --base.")
        return
    fix = "Give --base the model that the victim was tuned from."
    victim_net, config = load_skeleton(setup.source), load_config(setup.base)
    if has_tokenizer(setup.base):  # Tuning may have added tokens, and `_check_tokens` tells that from other changes.
        config.get_text_config().vocab_size = victim_net.config.get_text_config().vocab_size
    victim, base = (
        {name: weight.shape for name, weight in net.named_parameters(remove_duplicate=False)}
        for net in (victim_net, skeleton_of(config))
    )
    if victim != base:
        raise InputError(f"{setup.base.name} and {setup.source.name} have different weights or shapes. {fix}")
    _check_tokens(setup.source, setup.base, fix)


def _check_tokens(victim: ModelSource, base: ModelSource, fix: str) -> None:
    """Raise `InputError` if a token's id differs between the base and the victim, since both get the victim's ids.

    Tuning may add tokens, at the end or in the place of unused ones.
    """
    if not has_tokenizer(base):
        log.warning("%s has no tokenizer, so its tokens are taken to be those of %s.", base.name, victim.name)
        return
    tuned, original = (load_codec(source, chat=False).tokenizer for source in (victim, base))
    numbers, added = tuned.get_vocab(), {*tuned.added_tokens_decoder, *original.added_tokens_decoder}
    moved = [
        (number, token)
        for token, number in original.get_vocab().items()
        if numbers.get(token) != number and (token in numbers or number not in added)
    ]
    if moved:
        number, token = min(moved)
        there = f"number {numbers[token]}" if token in numbers else "missing"
        raise InputError(
            f"{victim.name} and its base {base.name} have different tokenizers: {token!r} is number {number} in the "
            f"base, and {there} in the model. {fix}"
        )
