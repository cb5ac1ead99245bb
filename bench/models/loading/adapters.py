"""Merges a PEFT adapter into its base model, and checks that the result gives the same logits as peft does."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bench.common.errors import InputError
from bench.models.loading.checkpoint import ADAPTER_CONFIG, damaged, read_settings, stored_tensors, weight_files
from bench.models.loading.source import ModelSource
from bench.models.ties import set_tied

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PROBE_TOKENS = 32
ROUNDING = 5e-4
"""The error allowed for float32 rounding, relative to the logits' spread. The largest seen is Pythia's, at 1e-4."""
LOST_TO_HALF_PRECISION = 0.1
"""The further error allowed for rounding merged weights to 16 bits, relative to the adapter's effect on the logits."""

_OTHER_TASKS = {"SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "SEQ_2_SEQ_LM"}
_NO_WEIGHTS_TO_MERGE = {"ADAPTION_PROMPT", "XLORA", "POLY"}
_UNMERGEABLE_OPTIONS = ("alora_invocation_tokens", "layer_replication", "arrow_config")
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_MERGE_YOURSELF = "Give --model a folder that holds the whole tuned model."


def check_kind(source: ModelSource) -> None:
    """Raise `InputError` if adapter_config.json shows that the adapter can't be merged into a causal model."""
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING
    from peft.config import PromptLearningConfig

    settings = read_settings(source.folder / ADAPTER_CONFIG)
    kind, task = str(settings.get("peft_type")), settings.get("task_type")
    if kind not in PEFT_TYPE_TO_CONFIG_MAPPING:
        raise InputError(f"The adapter {source.name} has the peft_type {kind}, which peft doesn't know. Upgrade peft.")
    if task in _OTHER_TASKS:
        raise InputError(f"The adapter {source.name} is for {task}. Give --model one that was tuned for CAUSAL_LM.")
    options = [option for option in _UNMERGEABLE_OPTIONS if settings.get(option)]
    if options or kind in _NO_WEIGHTS_TO_MERGE or issubclass(PEFT_TYPE_TO_CONFIG_MAPPING[kind], PromptLearningConfig):
        raise InputError(
            f"The adapter {source.name} ({' with '.join([kind, *options])}) can't be merged into its base's weights, "
            f"and defenses protect weights. {_MERGE_YOURSELF}"
        )


def tensor_shapes(source: ModelSource) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor in the adapter's files, by name."""
    shapes = {key: tensor.shape for key, tensor in stored_tensors(source.folder, source.name).items()}
    for file in (file for file in weight_files(source.folder) if file.suffix == ".bin"):
        try:
            shapes = {key: tuple(value.shape) for key, value in torch.load(file, "meta", weights_only=True).items()}
        except (UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise damaged(source.name, error) from error
    return shapes


def vocabulary_tensors(source: ModelSource, base: PreTrainedModel) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the adapter's tensors for the embeddings and the head. `base` may be on the meta device."""
    names = _embedding_and_head_names(base)
    return {key: shape for key, shape in tensor_shapes(source).items() if names & set(key.split("."))}


def tuned_rows(source: ModelSource, base: PreTrainedModel) -> int:
    """Return the vocabulary size that the model had when the adapter was trained."""
    for key, shape in vocabulary_tensors(source, base).items():
        if key.endswith(tuple(f"{name}.weight" for name in ["base_layer", *_embedding_and_head_names(base)])):
            return shape[0]
    trained = read_settings(source.folder / ADAPTER_CONFIG).get("trainable_token_indices") or []
    lists = trained.values() if isinstance(trained, dict) else [trained]
    return max([len(base.get_input_embeddings().weight), *(token + 1 for tokens in lists for token in tokens)])


def merge(source: ModelSource, base: PreTrainedModel, verify: bool = True) -> PreTrainedModel:
    """Merge the adapter into `base`, in place, and return the merged model. With `verify`, check its logits.

    The head stays tied to the embeddings only if the adapter leaves the two equal.
    """
    dtype, was_tied = base.dtype, is_tied(base)
    rows = tuned_rows(source, base)
    shared = min(rows, len(base.get_input_embeddings().weight))
    probe = torch.linspace(0, shared - 1, PROBE_TOKENS).long()[None]

    def logits(net: nn.Module) -> Tensor:
        with nullcontext() if dtype == torch.float32 else _InFloat32():
            return net(input_ids=probe, use_cache=False).logits[0, :, :shared] if verify else torch.zeros(1)

    # peft initialises weights randomly before it loads them, and warns of cases that are handled here.
    with torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        untuned = logits(base)
        _resize(base, rows)
        for module in _embeddings_and_head(base):  # Whether the two stay equal must not depend on the dtype.
            module.float()
        tuned = _load(source, base)
        try:
            wanted = logits(tuned)
            _untie(tuned)
            net: PreTrainedModel = tuned.merge_and_unload()
        except (RuntimeError, ValueError, AttributeError, TypeError) as error:
            raise InputError(f"The adapter {source.name} doesn't merge: {error} {_MERGE_YOURSELF}") from error
        _check_finite(source, net, shared)
        _retie(net, was_tied)
        for module in _embeddings_and_head(net):
            module.to(dtype)
        _check_logits(source, dtype, untuned, wanted, logits(net))
    return net


def is_tied(net: PreTrainedModel) -> bool:
    embeddings, head = _embeddings_and_head(net)
    return head.weight is embeddings.weight


def _embeddings_and_head(net: PreTrainedModel) -> tuple[Any, Any]:
    return net.get_input_embeddings(), net.get_output_embeddings()


def _embedding_and_head_names(net: PreTrainedModel) -> set[str]:
    """Return the embeddings' and the head's module names without their prefixes, which differ in an adapter."""
    ends = _embeddings_and_head(net)
    return {name.rpartition(".")[2] for name, module in net.named_modules() if module in ends}


def _resize(net: PreTrainedModel, rows: int) -> None:
    """Resize the vocabulary to `rows` tokens. New rows are NaN, to reveal any that the adapter doesn't fill."""
    before = len(net.get_input_embeddings().weight)
    if rows != before:
        net.resize_token_embeddings(rows, mean_resizing=False)
        for weight in (weight for module in _embeddings_and_head(net) for weight in module.parameters()):
            weight[before:] = torch.nan


def _load(source: ModelSource, base: PreTrainedModel) -> Any:
    from peft import PeftModel, load_peft_weights

    def refusal(cause: str) -> InputError:
        return InputError(
            f"The adapter {source.name} doesn't load whole into its base: {cause.rstrip('.')}. Check "
            "base_model_name_or_path, and save the adapter from the model itself, not from a compiled or wrapped one."
        )

    folder = str(source.folder)
    try:
        tuned = PeftModel.from_pretrained(base, folder, torch_device="cpu")
        report = tuned.load_adapter(folder, tuned.active_adapter, torch_device="cpu")  # This reports missing weights.
    except (RuntimeError, ValueError, AttributeError, TypeError, KeyError, ImportError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:400]
        raise refusal(cause) from error
    if report.missing_keys:
        raise refusal(f"it lacks {min(report.missing_keys)}")
    # peft saves a resized embedding twice, under one name that it reads and one that it doesn't.
    held = load_peft_weights(folder, device="cpu") if report.unexpected_keys else {}
    used = [value for key, value in held.items() if key not in report.unexpected_keys]
    for key in report.unexpected_keys:
        if key not in held or not any(torch.equal(held[key], value) for value in used):
            raise refusal(f"its {key} has no place there")
    return tuned.eval()


def _untie(net: nn.Module) -> None:
    """Give each tied module its own copy of its weight. Merging is in place, so it would otherwise change both."""
    seen = set()
    for module in net.modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None:
            if weight.data_ptr() in seen:
                module.weight = nn.Parameter(weight.clone(), requires_grad=False)
            seen.add(weight.data_ptr())


def _retie(net: PreTrainedModel, was_tied: bool) -> None:
    embeddings, head = _embeddings_and_head(net)
    if was_tied and torch.allclose(head.weight, embeddings.weight, rtol=1e-5, atol=1e-7):
        head.weight = embeddings.weight
    set_tied(net, is_tied(net))


def _check_finite(source: ModelSource, net: PreTrainedModel, shared: int) -> None:
    for name, weight in net.named_parameters():
        if not weight.isfinite().all():
            new_rows = len(weight) > shared and weight[:shared].isfinite().all()
            raise InputError(
                f"The adapter {source.name} adds tokens, but doesn't hold all their rows of {name}. Save it with "
                "save_embedding_layers=True."
                if new_rows
                else f"The adapter {source.name} makes {name} NaN or infinite. Give --model an earlier checkpoint."
            )


def _check_logits(source: ModelSource, dtype: torch.dtype, untuned: Tensor, wanted: Tensor, got: Tensor) -> None:
    """Raise `InputError` if the merged model's logits `got` differ from peft's `wanted` by more than rounding."""

    def distance(logits: Tensor) -> float:
        return float((logits.log_softmax(-1) - wanted.log_softmax(-1)).norm())

    error, effect, half = distance(got), distance(untuned), dtype in _HALF_DTYPES
    spread = float((wanted - wanted.mean(-1, keepdim=True)).norm())
    if not error <= ROUNDING * spread + half * LOST_TO_HALF_PRECISION * effect:
        fix = f"Rounding to {str(dtype).removeprefix('torch.')} can do that: try --dtype float32." if half else ""
        raise InputError(
            f"Merged into its base, the adapter {source.name} gives other logits than peft does: they are off by "
            f"{error / max(effect, error):.0%} of its effect. {fix or _MERGE_YOURSELF}"
        )


class _InFloat32(TorchFunctionMode):
    """Upcasts each operation's 16-bit arguments to float32, because 16-bit rounding noise would hide a faulty merge."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        def upcast(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype in _HALF_DTYPES else value

        return func(*map(upcast, args), **{name: upcast(value) for name, value in (kwargs or {}).items()})
