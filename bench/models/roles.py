"""Finds a decoder layer's attention and MLP matrices by role (q, k, v, o, gate, up, down), in any supported family."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from bench.common.errors import NotApplicable
from bench.models.activations import BY_CLASS, Activation
from bench.models.anatomy import Anatomy

Role = Literal["q", "k", "v", "o", "gate", "up", "down"]
"""The role of a matrix: attention's q, k, v and o, or an MLP's, as in down(Act(gate x) * up x) or down(Act(up x))."""

_FUSED_QKV = ("c_attn", "qkv_proj", "query_key_value")
_ENDINGS: dict[Role, tuple[str, ...]] = {
    "q": ("q_proj", *_FUSED_QKV),
    "k": ("k_proj", *_FUSED_QKV),
    "v": ("v_proj", *_FUSED_QKV),
    "o": ("o_proj", "out_proj", "dense", "attn.c_proj"),
    "gate": ("gate_proj", "gate_up_proj"),
    "up": ("up_proj", "gate_up_proj", "fc1", "c_fc", "fc_in", "dense_h_to_4h"),
    "down": ("down_proj", "fc2", "mlp.c_proj", "fc_out", "dense_4h_to_h"),
}


@dataclass(frozen=True, eq=False)
class Projection:
    """Locates one linear map of a layer, such as its q projection, even within a fused or transposed weight."""

    module: str
    bias: str | None
    rows: Tensor
    """The indices of the module's outputs that belong to this role. That is all of them, unless the module is fused."""
    transposed: bool
    """Whether the weight is stored as `[inputs, outputs]`, as in GPT-2."""

    @property
    def weight(self) -> str:
        """The name of the module's weight."""
        return f"{self.module}.weight"

    def upright(self, stored: Tensor) -> Tensor:
        """Return a view of the module's whole weight, or of a mask for it, as `[outputs, inputs]`."""
        return stored.T if self.transposed else stored

    def read(self, weights: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return this projection's `[outputs, inputs]` matrix and its bias, which is zeros if the module has none."""
        matrix = self.upright(weights[self.weight])[self.rows]
        return matrix, weights[self.bias][self.rows] if self.bias else matrix.new_zeros(len(matrix))


@dataclass(frozen=True)
class MLP:
    """A decoder layer's MLP: its module's name, its activation function and its projections."""

    module: str
    activation: Activation
    activated: Projection
    """The projection that feeds the activation: the gate of a gated MLP, or the up projection of a plain MLP."""
    linear: Projection | None
    """The up projection of a gated MLP, or None for a plain MLP."""
    down: Projection


def find_projection(anatomy: Anatomy, layer: int, role: Role) -> Projection:
    """Find a layer's projection by role. Raises `NotApplicable` if there is none, or if its layout is unknown."""
    family, modules = anatomy.config.model_type, _modules_with_role(anatomy, layer, role)
    if role in ("gate", "up", "down") and anatomy.experts.intersection(anatomy.layer_weights([layer])):
        raise NotApplicable(f"layer {layer} of this {family} model is a mixture of experts, not one MLP")
    if len(modules) != 1:
        raise NotApplicable(f"layer {layer} of this {family} model has no single `{role}` matrix under a known name")
    (module,) = modules
    transposed = anatomy.module_types[module] == "Conv1D"
    rows = torch.arange(anatomy.shapes[f"{module}.weight"][transposed])
    if module.endswith(".gate_up_proj"):
        rows = rows.chunk(2)[role == "up"]
    elif module.endswith(_FUSED_QKV):
        rows = _split_qkv(anatomy, rows)["qkv".index(role)]
    return Projection(module, f"{module}.bias" if f"{module}.bias" in anatomy.shapes else None, rows, transposed)


def mlp_roles(anatomy: Anatomy, layer: int) -> list[Role]:
    """Return the roles of the matrices in a layer's MLP. They include `gate` only if the MLP is gated."""
    return ["gate", "up", "down"] if _modules_with_role(anatomy, layer, "gate") else ["up", "down"]


def find_mlp(anatomy: Anatomy, layer: int) -> MLP:
    """Find a layer's MLP. Raises `NotApplicable` unless it is a module of its own, with a SiLU or GELU activation."""
    family = anatomy.config.model_type
    activated, *linear, down = (find_projection(anatomy, layer, role) for role in mlp_roles(anatomy, layer))
    module = down.module.rpartition(".")[0]
    if module == f"{anatomy.layers_name}.{layer}" or not anatomy.cuttable.get(module):
        raise NotApplicable(f"a {family} model's MLP is no module that takes its input alone, so it can't be replaced")
    kinds = {kind for name, kind in anatomy.module_types.items() if name.rpartition(".")[0] == module}
    if len(known := kinds & BY_CLASS.keys()) != 1:
        others = ", ".join(sorted(kinds - {"Linear", "Conv1D", "Dropout"})) or "a plain function"
        raise NotApplicable(f"this {family} model's MLP has {others} for an activation, not a SiLU or GELU module")
    return MLP(module, BY_CLASS[known.pop()], activated, next(iter(linear), None), down)


def _modules_with_role(anatomy: Anatomy, layer: int, role: Role) -> list[str]:
    """Return the names of the layer's modules whose names match this role."""
    endings = tuple(f".{ending}.weight" for ending in _ENDINGS[role])
    return [name.removesuffix(".weight") for name in anatomy.layer_weights([layer]) if name.endswith(endings)]


def _split_qkv(anatomy: Anatomy, rows: Tensor) -> list[Tensor]:
    """Split a fused QKV matrix's row indices into those of q, k and v. Raises `NotApplicable` for an unknown layout."""
    config = anatomy.config
    heads = config.num_attention_heads
    if config.model_type == "gpt_neox":  # Each head's q, k and v lie together.
        return [third.flatten() for third in rows.view(heads, 3, -1).unbind(1)]
    if config.model_type in ("gpt2", "phi3"):
        shared = getattr(config, "num_key_value_heads", heads)
        size = len(rows) // (heads + 2 * shared)
        return list(rows.split([heads * size, shared * size, shared * size]))
    raise NotApplicable(f"a {config.model_type} model fuses q, k and v in an unknown layout; secure whole layers")
