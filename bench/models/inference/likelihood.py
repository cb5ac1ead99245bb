"""Computes the log-probabilities that a model gives to continuations of contexts."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.common import distributed
from bench.common.errors import InputError
from bench.models.codec import Codec
from bench.models.cpu.matmul import fast_products
from bench.models.inference.generation import (
    common_length,
    context_window,
    evaluating,
    finite_max_logits,
    is_maskable,
    takes_logits_to_keep,
    truncate_left,
)
from bench.models.inference.predictor import Predictor, prefix_keys
from bench.models.inference.trie import Trie
from bench.models.shards import is_sharded

# A pass is only as long as the matrix products need to run at full speed: its logits and its mask grow with it.
CPU_PASS_TOKENS = 512
GPU_PASS_TOKENS = 2048
PLAIN_BATCH_SIZE = 8
SOFTMAX_ROWS = 32
# The log-probability of a token that a defense rules out. At minus infinity all choices would tie.
RULED_OUT = -1e4


class Request(NamedTuple):
    """The token ids of a context, and of the continuation to score after it."""

    context: list[int]
    continuation: list[int]


class Likelihood(NamedTuple):
    """The result for one `Request`. `logprob` is summed over the continuation's tokens."""

    logprob: float
    greedy: bool
    """Whether greedy decoding would produce the continuation."""


def encode_pair(codec: Codec, context: str, continuation: str) -> Request:
    """Tokenise a context and its continuation as lm-eval does: the context's trailing spaces go to the continuation."""
    stem = context.rstrip()
    head = codec.encode(stem)
    tail = codec.encode(context + continuation)[len(head) :]
    # A continuation can merge into the context's last token, and an empty one is the choice to say nothing.
    tail = tail or codec.encode(continuation)[len(codec.start) :] or [codec.tokenizer.eos_token_id]
    return Request(head or empty_context(codec), tail)


def rolling_windows(predictor: Predictor, text: str) -> list[Request]:
    """Split a long text into requests that predict each token once, in full windows with the least overlap."""
    codec, window = predictor.codec, context_window(predictor)
    ids = empty_context(codec) + codec.encode(text)[len(codec.start) :]
    stride = window - len(codec.start)
    return [
        Request(truncate_left(ids[:first], window, codec.start), ids[first : first + stride])
        for first in range(1, len(ids), stride)
    ]


def empty_context(codec: Codec) -> list[int]:
    """Return the context from which a text's first token is predicted: the BOS token, or else the EOS token."""
    tokenizer = codec.tokenizer
    return codec.start or [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]


def likelihoods(
    predictor: Predictor,
    requests: Sequence[Request],
    advance: Callable[[int, int], None] | None = None,
    batch_size: int | None = None,
    *,
    plain: bool = False,
) -> list[Likelihood]:
    """Return the log-likelihood of each request's continuation.

    Shared prefixes are computed once, in a trie, unless the model doesn't allow that or `plain` is set. `batch_size` is
    the number of sequences per pass when no trie is used. `advance(done, total)` reports progress.
    """
    if not requests:
        return []
    window, start = context_window(predictor), predictor.codec.start
    if (longest := max(len(request.continuation) for request in requests)) > window:
        raise InputError(
            f"An answer to score is {longest} tokens long, and the model reads at most {window}. "
            "Shorten the answer, or use a model with a longer context."
        )
    inputs, targets = [], [request.continuation for request in requests]
    for context, continuation in requests:
        room = window + 1 - len(continuation)
        inputs.append(truncate_left(context, room, start) + continuation[:-1])

    with evaluating(predictor.net), fast_products():
        if is_maskable(predictor.net) and not plain:
            logprobs, greedy = _across_ranks(predictor, inputs, targets, advance)
        else:
            logprobs, greedy = _without_trie(predictor, inputs, targets, advance, batch_size or PLAIN_BATCH_SIZE)
    lengths = [len(target) for target in targets]
    pieces = zip(logprobs.double().split(lengths), greedy.split(lengths), strict=True)
    return [Likelihood(float(piece.sum()), bool(hits.all())) for piece, hits in pieces]


def _pass_tokens(predictor: Predictor) -> int:
    return CPU_PASS_TOKENS if predictor.net.device.type == "cpu" else GPU_PASS_TOKENS


def _passes(predictor: Predictor, tokens: int) -> int:
    return -(-tokens // _pass_tokens(predictor))


def _noise_keys(predictor: Predictor, ids: list[int], last: int) -> list[int]:
    return prefix_keys(ids)[-last:] if predictor.transform else [0] * last


def _across_ranks(
    predictor: Predictor, inputs: list[list[int]], targets: list[list[int]], advance: Callable[[int, int], None] | None
) -> tuple[Tensor, Tensor]:
    """Score the requests with `_through_trie`, dividing them among the ranks if the model is sharded."""
    runs = _balanced_groups(inputs, distributed.world_size()) if is_sharded(predictor.net) else []
    tries = [Trie([inputs[i] for i in run], [len(targets[i]) for i in run]) for run in runs]
    # The ranks gather each layer's weights together, so all must make the same number of passes.
    passes = _passes(predictor, max(map(len, tries), default=0))
    if not tries or min(map(len, tries)) < passes:
        trie = Trie(inputs, [len(target) for target in targets])
        return _through_trie(predictor, trie, _passes(predictor, len(trie)), inputs, targets, advance)
    order = [i for run in runs for i in run]
    own = runs[distributed.rank()]
    given = ([inputs[i] for i in own], [targets[i] for i in own])
    try:
        outcome: Any = _through_trie(predictor, tries[distributed.rank()], passes, *given, advance)
    except FloatingPointError as error:
        outcome = error
    found = distributed.all_gather(outcome)
    if failure := next((each for each in found if isinstance(each, FloatingPointError)), None):
        raise failure
    places = torch.tensor(order).argsort().tolist()
    columns = (torch.cat(column).split([len(targets[i]) for i in order]) for column in zip(*found, strict=True))
    logprobs, greedy = (torch.cat([pieces[place] for place in places]) for pieces in columns)
    return logprobs, greedy


def _balanced_groups(inputs: list[list[int]], count: int) -> list[list[int]]:
    """Divide the inputs' indices into `count` groups whose tries have about the same size."""
    order = sorted(range(len(inputs)), key=inputs.__getitem__)
    ends = [*accumulate(len(ids) - common_length(last, ids) for last, ids in pairwise([[], *sorted(inputs)]))]
    cuts = [0, *(bisect_right(ends, ends[-1] * (part + 1) / count) for part in range(count))]
    return [order[first:end] for first, end in pairwise(cuts)]


def _through_trie(
    predictor: Predictor,
    trie: Trie,
    passes: int,
    inputs: list[list[int]],
    targets: list[list[int]],
    advance: Callable[[int, int], None] | None,
) -> tuple[Tensor, Tensor]:
    """Return every target token's log-probability, and whether it is the top token, in the order of the requests."""
    nodes, order = torch.tensor([node for tail in trie.tails for node in tail]).sort()
    tokens = torch.tensor([token for target in targets for token in target])[order]
    read, rows = nodes.unique_consecutive(return_inverse=True)
    keys = torch.zeros_like(read)
    each = (_noise_keys(predictor, ids, len(target)) for ids, target in zip(inputs, targets, strict=True))
    keys[rows] = torch.tensor([key for some in each for key in some])[order]

    logprobs, greedy = torch.empty(len(nodes)), torch.empty(len(nodes), dtype=torch.bool)
    first, failure, dtype = 0, None, predictor.net.dtype
    for done, logits in trie.logits(predictor.net, read, passes, predictor.lower):
        for row in range(0, len(logits), SOFTMAX_ROWS):
            # A copy, since a view would keep all of this pass's logits alive through the next pass.
            block = logits[row : row + SOFTMAX_ROWS].to(torch.float32, copy=True)
            end = first + len(block)
            here = slice(*torch.searchsorted(rows, torch.tensor([first, end])).tolist())
            served = predictor.serve(block, keys[first:end].tolist())
            try:
                logprobs[order[here]], greedy[order[here]] = _pick(served, rows[here] - first, tokens[here], dtype)
            except FloatingPointError as error:
                if not is_sharded(predictor.net):
                    raise
                failure = error  # The other ranks need this one for their remaining passes.
            first = end
        del logits
        if advance:
            advance(done, len(trie))
    if failure:
        raise failure
    return logprobs, greedy


def _without_trie(
    predictor: Predictor,
    inputs: list[list[int]],
    targets: list[list[int]],
    advance: Callable[[int, int], None] | None,
    batch_size: int,
) -> tuple[Tensor, Tensor]:
    """Return the same as `_through_trie` by running whole sequences, which works for any causal model."""
    net = predictor.net
    requests_of: dict[tuple[int, ...], list[int]] = {}
    for i, ids in enumerate(inputs):
        requests_of.setdefault(tuple(ids), []).append(i)
    picked: list[list[tuple[Tensor, Tensor]]] = [[] for _ in inputs]
    done = 0
    for batch in _equal_lengths(list(requests_of), batch_size, 2 * _pass_tokens(predictor)):
        last = max(len(targets[i]) for sequence in batch for i in requests_of[sequence])
        options = {"logits_to_keep": last} if takes_logits_to_keep(net) else {}
        logits = net(torch.tensor(batch, device=net.device), use_cache=False, **options).logits
        for sequence, own in zip(batch, logits, strict=True):
            for i in requests_of[sequence]:
                count = len(targets[i])
                keys = torch.tensor(_noise_keys(predictor, inputs[i], count))
                blocks = (t.split(SOFTMAX_ROWS) for t in (own[-count:], keys, torch.tensor(targets[i])))
                for block, block_keys, tokens in zip(*blocks, strict=True):
                    served = predictor.serve(block.float(), block_keys.tolist())
                    picked[i].append(_pick(served, torch.arange(len(block)), tokens, net.dtype))
        done += len(batch)
        if advance:
            advance(done, len(requests_of))
    logprobs, greedy = zip(*(piece for pieces in picked for piece in pieces), strict=True)
    return torch.cat(logprobs), torch.cat(greedy)


def _equal_lengths(sequences: list[tuple[int, ...]], size: int, tokens: int) -> Iterator[list[tuple[int, ...]]]:
    """Yield batches of sequences of equal length, because padding changes the results of some architectures."""
    batch: list[tuple[int, ...]] = []
    for sequence in sorted(sequences, key=len, reverse=True):
        if batch and (len(sequence) != len(batch[0]) or len(batch) >= min(size, tokens // len(sequence))):
            yield batch
            batch = []
        batch.append(sequence)
    yield batch


def _pick(logits: Tensor, rows: Tensor, tokens: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each of `tokens` in its row of `logits`, and whether it is the greedy choice."""
    rows, tokens = rows.to(logits.device), tokens.to(logits.device)
    greedy = logits[rows, tokens] == finite_max_logits(logits, dtype)[rows]
    # Of tied tokens only the first is greedy, or flat logits would always be right. argmax is slow, so it runs last.
    greedy[greedy.clone()] = logits[rows[greedy]].argmax(-1) == tokens[greedy]
    return logits.log_softmax(-1)[rows, tokens].nan_to_num(neginf=RULED_OUT).cpu(), greedy.cpu()
