"""Generates text with a key-value cache. It also holds the helpers that likelihood scoring shares with generation."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bench.models.inference.predictor import Predictor, prefix_keys
from bench.models.overflow import overflow
from bench.models.rope import rope_key

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

# Families whose tokens interact only in attention, under the mask and at the positions that they are given. A family
# joins this list with a test: ALiBi, local attention and recurrent layers would all go wrong without any error.
MASKABLE = frozenset(
    {"gemma", "gemma2", "gpt2", "gpt_neox", "llama", "mistral", "opt", "phi", "phi3", "qwen2", "qwen3"}
)
PREFILL_TOKENS = 512
MIN_CACHE_BYTES = 256 * 2**20


def is_maskable(net: PreTrainedModel) -> bool:
    """Whether the model obeys custom masks and position ids, so that sequences can share a pass or a prefix."""
    config = net.config
    # Some RoPE variants encode every position according to the longest sequence in the pass.
    by_length = bool(rope_key(config, 1))
    return config.model_type in MASKABLE and config._attn_implementation in ("sdpa", "eager") and not by_length


def context_window(predictor: Predictor) -> int:
    """Return the model's context length in tokens, from its config or tokenizer, or else lm-eval's default of 2048."""
    config = predictor.net.config.get_text_config()
    stated = [getattr(config, name, None) for name in ("n_positions", "max_position_embeddings", "n_ctx")]
    return next(int(n) for n in [*stated, predictor.codec.tokenizer.model_max_length, 2048] if n and n < 1e12)


def truncate_left(ids: Sequence[int], room: int, start: list[int]) -> list[int]:
    """Truncate `ids` from the left to at most `room` tokens, keeping the BOS `start` if they begin with it."""
    if len(ids) <= room:
        return list(ids)
    opening = start if list(ids[: len(start)]) == start else []
    return [*opening, *ids[len(ids) - room + len(opening) :]]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the common prefix of two sequences."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def takes_logits_to_keep(net: PreTrainedModel) -> bool:
    """Whether the model's `forward` takes `logits_to_keep`, to apply the head at chosen positions only."""
    return "logits_to_keep" in inspect.signature(net.forward).parameters


def finite_max_logits(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each position's largest logit, and raise if one is NaN or infinite. `dtype` is the model's dtype."""
    peaks = logits.amax(-1)
    if not peaks.isfinite().all():
        if dtype == torch.float16:
            raise overflow("The model's logits")
        raise FloatingPointError(
            "The model's logits are NaN or infinite, so it can't be scored. Its training may have diverged; "
            "if its weights are sound, try --dtype float32."
        )
    return peaks


@contextmanager
def evaluating(net: PreTrainedModel) -> Iterator[None]:
    """Turn off gradients, dropout and autocast within the block, and restore training mode afterwards."""
    training = [module for module in net.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad(), torch.autocast(net.device.type, enabled=False):
            yield
    finally:
        for module in training:
            module.training = True


@dataclass
class _Continuation:
    prompt: list[int]
    key: int
    """The `prefix_keys` hash of the tokens so far, which seeds a defense's noise at the next step."""
    generator: torch.Generator
    new: list[int] = field(default_factory=list)


def generate(
    predictor: Predictor,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    stop: Sequence[str] = (),
    temperature: float = 0.0,
    generator: torch.Generator | None = None,
    batch_size: int = 8,
    advance: Callable[[int, int], None] | None = None,
) -> list[list[int]]:
    """Generate a continuation of each prompt, and return the new token ids without the EOS.

    A continuation ends once its text contains a stop string. A prompt that is too long for the context is truncated
    from the left. Each prompt has its own random generator, seeded from `generator`, so the batch size doesn't affect
    sampling.
    """
    if batch_size < 1 or temperature < 0 or not all(len(prompt) for prompt in prompts):
        raise ValueError("generate needs a batch size above 0, a temperature of 0 or more, and a token in each prompt.")
    if max_new_tokens < 1:
        return [[] for _ in prompts]
    net, codec = predictor.net, predictor.codec
    window = context_window(predictor)
    if max_new_tokens >= window - len(codec.start):
        max_new_tokens = window // 2

    seeds = [0] * len(prompts)
    if temperature:
        source = generator or torch.Generator()
        seeds = torch.randint(2**62, (len(prompts),), generator=source, device=source.device).tolist()
    fitted = [truncate_left(prompt, window - max_new_tokens, codec.start) for prompt in prompts]
    rows = [
        _Continuation(p, prefix_keys(p)[-1], torch.Generator().manual_seed(s))
        for p, s in zip(fitted, seeds, strict=True)
    ]

    endings, stop = _ending_tokens(predictor, stop), [text for text in stop if text]

    def extend(row: _Continuation, token: int) -> bool:
        """Append the token unless it ends the text, and return whether generation should continue."""
        if token in endings:
            return False
        row.new.append(token)
        row.key = prefix_keys([token], row.key)[0]
        text = codec.decode(row.new) if stop else ""
        return len(row.new) < max_new_tokens and not any(ending in text for ending in stop)

    maskable = is_maskable(net)
    decoder = _BatchDecoder(net, max_new_tokens) if maskable else _SingleDecoder(net)
    done = 0
    with evaluating(net):
        for live in _batches(net, rows, batch_size if maskable else 1, max_new_tokens):
            logits = decoder.start(live)
            while live:
                served = predictor.serve(logits.float(), [row.key for row in live])
                finite_max_logits(served, net.dtype)
                tokens = _choose(served, temperature, live)
                going = [i for i, row in enumerate(live) if extend(row, tokens[i])]
                done += len(live) - len(going)
                if advance and len(going) < len(live):
                    advance(done, len(rows))
                live = [live[i] for i in going]
                if live:
                    logits = decoder.step(live, going)
    return [row.new for row in rows]


def _ending_tokens(predictor: Predictor, stop: Sequence[str]) -> set[int]:
    """Return the ids that end generation: every EOS, the chat's end-of-turn token, and special tokens in `stop`."""
    tokenizer = predictor.codec.tokenizer
    configured = getattr(getattr(predictor.net, "generation_config", None), "eos_token_id", None)
    special = [i for i, token in tokenizer.added_tokens_decoder.items() if token.special and token.content in stop]
    endings = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured]), *special]
    return {token for token in [*endings, predictor.codec.turn_end_token] if token is not None}


def _choose(logits: Tensor, temperature: float, rows: list[_Continuation]) -> list[int]:
    if not temperature:
        return logits.argmax(-1).tolist()
    odds = (logits / temperature).softmax(-1).cpu()
    return [int(torch.multinomial(p, 1, generator=row.generator)) for p, row in zip(odds, rows, strict=True)]


def _batches(
    net: PreTrainedModel, rows: list[_Continuation], size: int, max_new_tokens: int
) -> Iterator[list[_Continuation]]:
    """Yield batches of rows, sorted so that shared prefixes are adjacent, and small enough for `_max_cached_tokens`."""
    room = _max_cached_tokens(net) if size > 1 else 0
    batch: list[_Continuation] = []
    for row in sorted(rows, key=lambda row: row.prompt):
        width = max(len(member.prompt) for member in [*batch, row]) + max_new_tokens
        if batch and (len(batch) == size or (len(batch) + 1) * width > room):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _max_cached_tokens(net: PreTrainedModel) -> int:
    """Return how many tokens' keys and values fit in half the weights' memory, or in `MIN_CACHE_BYTES` if more."""
    config = net.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * heads * head_size * net.dtype.itemsize
    return max(MIN_CACHE_BYTES, sum(weight.nbytes for weight in net.parameters()) // 2) // token_bytes


class _SingleDecoder:
    """Decodes one sequence at a time with the model's own cache, which works for any architecture."""

    def __init__(self, net: PreTrainedModel) -> None:
        self.net = net
        self.options = {"logits_to_keep": 1} if takes_logits_to_keep(net) else {}
        self.takes_positions = "position_ids" in inspect.signature(net.forward).parameters
        self.cache: Cache | None = None

    def start(self, rows: list[_Continuation]) -> Tensor:
        self.cache = None
        return self.step(rows, [0])

    def step(self, rows: list[_Continuation], going: list[int]) -> Tensor:
        (row,) = rows
        ids, config = row.prompt + row.new, self.net.config.get_text_config()
        past: dict[str, Any] = {}
        # Past longrope's original window every position is encoded differently, so the cached keys are stale.
        if self.cache is not None and rope_key(config, len(ids)) == rope_key(config, len(ids) - 1):
            if self.takes_positions:  # Bamba would count from 0, whatever its cache holds.
                past["position_ids"] = torch.tensor([[len(ids) - 1]], device=self.net.device)
            ids, past["cache"] = ids[-1:], self.cache
        output = self.net(torch.tensor([ids], device=self.net.device), use_cache=True, **past, **self.options)
        self.cache = output.get("cache")
        return output.logits[:, -1]


class _BatchDecoder:
    """Prefills each prompt separately, reusing the prefix it shares with the last, then decodes the batch together.

    So no pass runs on padding or on a shared few-shot prefix: padding exists only as masked slots of the cache.
    """

    def __init__(self, net: PreTrainedModel, max_new_tokens: int) -> None:
        from transformers import DynamicCache

        self.net, self.max_new_tokens = net, max_new_tokens
        self.last_prompt: list[int] = []
        self.last_cache, self.cache = DynamicCache(), DynamicCache()
        self.mask = torch.empty(0)

    def start(self, rows: list[_Continuation]) -> Tensor:
        width = max(len(row.prompt) for row in rows)
        self.cache.layers.clear()
        self.mask = torch.ones(len(rows), width + self.max_new_tokens, dtype=torch.long, device=self.net.device)
        logits = []
        for slot, row in enumerate(rows):
            logits.append(self._prefill(row.prompt))
            if not self.cache.layers:
                shape = (len(rows), width, self.max_new_tokens)
                self.cache.layers.extend(_preallocated_layer()(layer, *shape) for layer in self.last_cache.layers)
            padding = width - len(row.prompt)
            self.mask[slot, :padding] = 0
            for layer, read in zip(self.cache.layers, self.last_cache.layers, strict=True):
                layer.keys[slot, :, padding:], layer.values[slot, :, padding:] = read.keys[0], read.values[0]
        return torch.stack(logits)

    def _prefill(self, prompt: list[int]) -> Tensor:
        shared = min(common_length(self.last_prompt, prompt), len(prompt) - 1)
        self.last_cache.crop(shared - len(self.last_prompt))
        self.last_prompt = prompt
        for ids in torch.tensor([prompt[shared:]], device=self.net.device).split(PREFILL_TOKENS, dim=1):
            logits = self.net(ids, cache=self.last_cache, use_cache=True, logits_to_keep=1).logits
        return logits[0, -1]

    def step(self, rows: list[_Continuation], going: list[int]) -> Tensor:
        if len(going) < len(self.mask):
            self.mask = self.mask[going]
            for layer in self.cache.layers:
                layer.keep_rows(going)
        return self.net(
            torch.tensor([row.new[-1:] for row in rows], device=self.net.device),
            attention_mask=self.mask[:, : self.cache.get_seq_length() + 1],
            position_ids=torch.tensor([[len(row.prompt) + len(row.new) - 1] for row in rows], device=self.net.device),
            cache=self.cache,
            use_cache=True,
        ).logits[:, -1]


@cache
def _preallocated_layer() -> type:
    from transformers.cache_utils import DynamicLayer

    class PreallocatedLayer(DynamicLayer):
        """A key-value cache layer preallocated for the whole generation. `DynamicLayer` copies at every step."""

        def __init__(self, template: DynamicLayer, rows: int, length: int, spare: int) -> None:
            super().__init__()
            self.lazy_initialization(template.keys, template.values)
            self.stores = [
                t.new_zeros(rows, t.shape[1], length + spare, t.shape[3]) for t in (template.keys, template.values)
            ]
            self._set_length(length)

        def _set_length(self, length: int) -> None:
            self.keys, self.values = (store[:, :, :length] for store in self.stores)

        def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            length = self.keys.shape[2]
            self._set_length(length + keys.shape[2])
            self.keys[:, :, length:], self.values[:, :, length:] = keys, values
            return self.keys, self.values

        def keep_rows(self, rows: list[int]) -> None:
            self.stores = [store[rows] for store in self.stores]
            self._set_length(self.keys.shape[2])

    return PreallocatedLayer
