"""Describes a model's structure (layers, weight names and shapes) in the same terms for every architecture."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bench.common.errors import InputError
from bench.models.taps import first_tensor, input_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

EMBED = -1
"""The block number of the embeddings. Decoder layers are blocks 0 to n - 1, and the final norm and head are block n."""

_TRACE_TOKENS = 5
_ROUTED = ("top_k", "num_experts_per_tok")


@dataclass(frozen=True)
class Part:
    """A part of a model: the blocks `first` to `last`, both included, or one `module` inside a single layer."""

    first: int
    last: int
    module: str | None = None


def layers_name(net: PreTrainedModel) -> str:
    """Return the name of the `ModuleList` that holds the decoder layers, such as `model.layers`."""
    count = net.config.get_text_config().num_hidden_layers
    inside = set(net.get_decoder().modules())
    for name, module in net.named_modules():
        if module in inside and isinstance(module, nn.ModuleList) and len(module) == count:
            return str(name)
    raise InputError(f"A {net.config.model_type} model keeps no one list of decoder layers, so it can't be cut up.")


def matrix_flops(net: PreTrainedModel) -> dict[str, float]:
    """Return the forward FLOPs per token of each weight matrix, by name. Embedding look-ups are left out."""
    from transformers import PreTrainedModel

    layers, shares = layers_name(net), expert_shares(net)
    models = (name for name, module in net.named_modules() if name and isinstance(module, PreTrainedModel))
    towers = [name for name in models if not within(layers, name)]  # These encode images or sound, not text.
    flops = {}
    for owner, module in net.named_modules():
        if isinstance(module, nn.Embedding) or any(within(owner, tower) for tower in towers):
            continue
        for name, weight in module.named_parameters(owner, recurse=False):
            if weight.ndim > 1 and not name.endswith("bias"):
                flops[name] = 2.0 * weight.numel() * shares.get(name, 1)
    return flops


def expert_shares(net: PreTrainedModel) -> dict[str, float]:
    """Return, for each matrix of a mixture of experts, the fraction of it that one token uses."""
    shares = {}
    for name, weight in net.named_parameters(remove_duplicate=False):
        owner = name.rpartition(".")[0]
        block, listed, _ = name.partition(".experts.")
        # A convolution's kernel has three dimensions too.
        if weight.ndim == 3 and not isinstance(net.get_submodule(owner), nn.Conv1d):
            count, block = len(weight), block if listed else owner.rpartition(".")[0]
        elif weight.ndim == 2 and listed:
            experts = net.get_submodule(f"{block}.experts")
            count = getattr(experts, "num_experts", None) or len(list(experts.children()))
        else:
            continue
        # The experts per token are read from the router, since configurations have more names for that number.
        routed = [getattr(m, key, None) for m in net.get_submodule(block).modules() for key in _ROUTED]
        chosen = next((number for number in routed if isinstance(number, int)), None)
        if chosen or listed:
            shares[name] = min((chosen or count) / count, 1)
    return shares


def within(name: str, module: str) -> bool:
    """Whether `name` is the module `module`, or something inside it."""
    return name == module or name.startswith(module + ".")


class Anatomy:
    """A model's structure: its layers, and its weights' names and shapes. It holds no weight values.

    It is found by tracing one short forward pass, so no table of architectures is needed.
    """

    def __init__(self, net: PreTrainedModel) -> None:
        self.config = copy.deepcopy(net.config.get_text_config())
        self.config._name_or_path = ""  # The path would tell an attack where the checkpoint is.
        self.num_layers: int = self.config.num_hidden_layers
        self.hidden_size: int = self.config.hidden_size
        self.layers_name = layers_name(net)
        named = dict(net.named_parameters(remove_duplicate=False))
        self.shapes = {name: tuple(weight.shape) for name, weight in named.items()}
        """Every weight's shape. A tied weight is here under each of its names."""
        first_names = {id(weight): name for name, weight in net.named_parameters()}
        self.canonical = {name: first_names[id(weight)] for name, weight in named.items()}
        """Maps each weight's name to its name in `named_parameters()`. The two differ only for a tied weight."""
        names = {module: name for name, module in net.named_modules()}
        self.token_matrix, self.head_matrix = (
            f"{names[module]}.weight" for module in (net.get_input_embeddings(), net.get_output_embeddings())
        )
        """The names of the token embeddings and of the head's matrix. Each has a row for each token."""
        self.module_types = {name: type(module).__name__ for name, module in net.named_modules()}
        self.matrix_flops = matrix_flops(net)
        self.experts = frozenset(expert_shares(net))
        """The names of the expert matrices, if the model is a mixture of experts."""
        self.neutral = _neutral_values(net)
        """The value at which each 1-D weight has no effect: 0 for a bias, 1 for a norm (0 if it adds 1 itself)."""
        self.cuttable: dict[str, bool] = {}
        """The modules that can run alone, on one vector per token. True if a module takes and returns nothing else."""
        self.layer_outputs = 0
        """The length of the tuple that a layer returns; 0 if it returns a tensor."""
        self._after_layers: set[str] = set()
        self._trace(net)
        self.packs = False
        """Whether several queries can be packed into one row without affecting each other. `examine` sets it."""
        self.varlen = False
        """Whether such a row can use the variable-length attention kernel on this device. `examine` sets it."""

    @property
    def whole(self) -> Part:
        """The part that covers the entire model, from the embeddings to the head."""
        return Part(EMBED, self.num_layers)

    @property
    def tied(self) -> bool:
        """Whether the head shares its matrix with the token embeddings."""
        return self.canonical[self.head_matrix] == self.canonical[self.token_matrix]

    def untied(self) -> Anatomy:
        """Return a copy of this anatomy in which the head's matrix is not tied to the embeddings."""
        other = copy.copy(self)
        other.canonical = {**self.canonical, self.token_matrix: self.token_matrix, self.head_matrix: self.head_matrix}
        return other

    def block(self, name: str) -> int:
        """Return the number of the block that a weight or module belongs to: `EMBED`, a layer, or `num_layers`."""
        if name.startswith(self.layers_name + "."):
            return int(name[len(self.layers_name) + 1 :].split(".")[0])
        return self.num_layers if {name, name.rpartition(".")[0]} & self._after_layers else EMBED

    def layer_weights(self, layers: Iterable[int]) -> list[str]:
        """Return the names of all weights in these decoder layers."""
        chosen = set(layers)
        if stray := chosen - set(range(self.num_layers)):
            raise InputError(f"There is no layer {min(stray)}: this model has layers 0 to {self.num_layers - 1}.")
        return [name for name in self.shapes if self.block(name) in chosen]

    @property
    def embedding_weights(self) -> list[str]:
        return self.weights(Part(EMBED, EMBED))

    @property
    def head_weights(self) -> list[str]:
        """The names of the weights of the final norm and the output head."""
        return self.weights(Part(self.num_layers, self.num_layers))

    def weights(self, part: Part) -> list[str]:
        """Return the names of all weights in a part of the model."""
        if part.module:
            return [name for name in self.shapes if within(name, part.module)]
        return [name for name in self.shapes if part.first <= self.block(name) <= part.last]

    def _trace(self, net: PreTrainedModel) -> None:
        """Run a short forward pass with hooks, to find `cuttable`, `layer_outputs` and the modules after the layers."""
        names = {module: name for name, module in net.named_modules()}
        last_layer = net.get_submodule(self.layers_name)[-1]
        past_layers = False
        calls: Counter[str] = Counter()

        def per_token(value: object) -> bool:
            rows = ((_TRACE_TOKENS,), (1, _TRACE_TOKENS))
            return isinstance(value, Tensor) and value.is_floating_point() and tuple(value.shape[:-1]) in rows

        def record_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            nonlocal past_layers
            if past_layers and not within(self.layers_name, names[module]) and names[module]:
                self._after_layers.add(names[module])
            inputs = [*args, *kwargs.values()]
            calls[names[module]] += 1
            # A module that is also handed the residual stream is no function of its first input alone.
            one_input = sum(map(per_token, inputs)) == 1 and per_token(input_of((args, kwargs)))
            if one_input and per_token(first_tensor(output)):
                self.cuttable[names[module]] = len(inputs) == 1 and isinstance(output, Tensor)
            if module is last_layer:
                past_layers = True
                self.layer_outputs = 0 if isinstance(output, Tensor) else len(output)

        hooks = [module.register_forward_hook(record_call, with_kwargs=True) for module in names]
        try:
            with torch.no_grad():
                net(torch.arange(3, 3 + _TRACE_TOKENS, device=net.device)[None], use_cache=False)
        finally:
            for hook in hooks:
                hook.remove()
        # A module that runs twice in a pass has no single input and output, so it can't be cut out.
        self.cuttable = {name: alone for name, alone in self.cuttable.items() if calls[name] == 1}


@torch.no_grad()
def _neutral_values(net: PreTrainedModel) -> dict[str, float]:
    values = {}
    for owner, module in net.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim > 1:
                continue
            neutral = float(name == "weight")
            if neutral and "RMSNorm" in type(module).__name__ and "Gated" not in type(module).__name__:
                zeros = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
                zeroed = torch.func.functional_call(module, {name: zeros}, zeros + 1)
                neutral = float(not zeroed.any())
            values[f"{owner}.{name}"] = neutral
    return values
