"""Checks that a model gives the same results when it is run in parts, or on packed queries, as when run normally."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bench.common.errors import InputError
from bench.models.anatomy import EMBED, Anatomy, Part, within
from bench.models.batch import Batch, Query
from bench.models.device_policy import policy_for
from bench.models.overflow import check_overflow
from bench.models.taps import CapturedIO, capture_io
from bench.models.varlen import kernel_is_right

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Run = Callable[[Part, Batch, Tensor | None], Tensor]

# Without packing, the first two queries share a pass, so padding is tested too.
_PROBE = Batch(Query(tuple(range(start, start + length))) for start, length in [(20, 7), (40, 6), (60, 2), (80, 1)])
_UNSUPPORTED_CALL_ERRORS = (TypeError, ValueError, RuntimeError, LookupError, AttributeError, AssertionError)
"""The errors that a model's code may raise when it is called in a way that it doesn't support."""


@torch.no_grad()
def verify_split(net: PreTrainedModel, anatomy: Anatomy, run: Run) -> None:
    """Raise `InputError` unless the model is causal, and running its blocks one by one reproduces its logits.

    This also sets `anatomy.packs` and `anatomy.varlen`, and removes from `anatomy.cuttable` each module that fails
    when run alone.
    """
    half = net.dtype != torch.float32
    layers = [f"{anatomy.layers_name}.{index}" for index in range(anatomy.num_layers)]
    inner = [[name for name in anatomy.cuttable if within(name, layer) and name != layer] for layer in layers]
    logits, truth = _run_separately(net, [name for names in inner for name in names])
    check_overflow(logits, net.dtype, "The model's logits")
    if not logits.isfinite().all():
        raise InputError(f"The model's logits are not finite in {net.dtype}. Check its weights, or set --dtype.")

    first = _PROBE.queries[0]
    opening = net(torch.tensor([first.ids[:3]], device=net.device), use_cache=False).logits[0]
    if not _same_logits(opening, logits[:3], half):
        raise InputError(
            f"This {net.config.model_type} model's logits depend on later tokens, so it can't be scored. "
            "Give --model a causal language model."
        )

    # Chunked and sparse attention act only on rows far longer than the probe, so their packing can't be checked.
    anatomy.packs = set(getattr(anatomy.config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    anatomy.packs = (
        anatomy.packs and _isolates_queries(run, anatomy) and _blocks_reproduce_logits(run, anatomy, logits, half)
    )
    if not (anatomy.packs or _blocks_reproduce_logits(run, anatomy, logits, half)):
        fix = "Try --dtype float32." if half else "Use a model of another family."
        raise InputError(
            f"A {net.config.model_type} model gives other logits in parts than whole, "
            f"so attacks on it can't be scored. {fix}"
        )
    for index, names in enumerate(inner):
        for name in names:
            if not (name in truth and _runs_alone(run, Part(index, index, name), *truth[name], half)):
                del anatomy.cuttable[name]
    if anatomy.packs and policy_for(net.device).accelerator and anatomy.config._attn_implementation == "sdpa":
        anatomy.varlen = True  # `run` reads this, so it is set before it is checked.
        anatomy.varlen = _varlen_reproduces_logits(net, run, anatomy, logits)


def _varlen_reproduces_logits(net: PreTrainedModel, run: Run, anatomy: Anatomy, logits: Tensor) -> bool:
    """Whether the variable-length kernel is right on this device, and the model gives `logits` with it."""
    half = net.dtype != torch.float32
    with suppress(*_UNSUPPORTED_CALL_ERRORS):
        configs = anatomy.config.per_layer_config
        sizes = {getattr(c, "head_dim", None) or anatomy.hidden_size // c.num_attention_heads for c in configs}
        # A replica trains in bfloat16 whatever the victim's dtype.
        dtypes = {torch.bfloat16, net.dtype} - {torch.float32}
        if all(kernel_is_right(net.device, dtype, size) for dtype in dtypes for size in sizes):
            with torch.autocast(net.device.type, torch.bfloat16, enabled=not half):
                return _isolates_queries(run, anatomy) and _same_logits(run(anatomy.whole, _PROBE, None), logits, True)
    return False


def _run_separately(net: PreTrainedModel, modules: Sequence[str]) -> tuple[Tensor, CapturedIO]:
    """Run each probe query alone. Return the logits, and the inputs and outputs of `modules` that saw every token."""
    logits, passes = [], []
    for query in _PROBE.queries:
        with capture_io(net, modules) as seen:
            logits.append(net(torch.tensor([query.ids], device=net.device), use_cache=False).logits[0])
        rows = {name: [side.flatten(0, -2) for side in pair] for name, pair in seen.items() if pair[0].ndim > 1}
        passes.append({name: pair for name, pair in rows.items() if len(pair[0]) == len(pair[1]) == len(query)})
    return torch.cat(logits).float(), {
        name: (torch.cat([seen[name][0] for seen in passes]), torch.cat([seen[name][1] for seen in passes]))
        for name in modules
        if all(name in seen for seen in passes)
    }


def _isolates_queries(run: Run, anatomy: Anatomy) -> bool:
    """Whether packed queries are independent: changing the first query must not change the others' hidden states."""
    first, *others = _PROBE.queries
    changed = Batch([Query(tuple(token + 10 for token in first.ids)), *others])
    with suppress(*_UNSUPPORTED_CALL_ERRORS):
        body = Part(EMBED, anatomy.num_layers - 1)
        one, other = (run(body, batch, None)[len(first) :].float() for batch in (_PROBE, changed))
        return bool((one - other).norm() <= 1e-5 * one.norm())
    return False


def _blocks_reproduce_logits(run: Run, anatomy: Anatomy, logits: Tensor, half: bool) -> bool:
    """Whether running the blocks one after another reproduces `logits`."""
    with suppress(*_UNSUPPORTED_CALL_ERRORS):
        hidden = run(Part(EMBED, EMBED), _PROBE, None)
        for block in range(anatomy.num_layers + 1):
            hidden = run(Part(block, block), _PROBE, hidden)
        return _same_logits(hidden, logits, half)
    return False


def _same_logits(found: Tensor, logits: Tensor, half: bool) -> bool:
    error, spread = (rows - rows.mean(-1, keepdim=True) for rows in (found.float() - logits, logits))
    return bool(error.norm() <= _tolerance(half) * spread.norm())


def _runs_alone(run: Run, part: Part, entered: Tensor, left: Tensor, half: bool) -> bool:
    """Whether running one module on its recorded input `entered` reproduces its recorded output `left`."""
    with suppress(*_UNSUPPORTED_CALL_ERRORS):
        errors, sizes = (rows.float().norm(dim=-1) for rows in (run(part, _PROBE, entered) - left, left))
        near = errors <= _tolerance(half) * (sizes + sizes.median())
        # In half precision, rounding alone can send a token to another expert. A module that mixes tokens spoils
        # at least the first of each later query, which is more than this allows.
        return bool(near.float().mean() >= 0.85 if half else near.all())
    return False


def _tolerance(half: bool) -> float:
    return 0.1 if half else 1e-3
