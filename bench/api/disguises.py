"""Declaring a weight in disguise, and the keyed steps that do it: how each is applied and undone, and at what cost."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from bench.models.weights import weights_digest

Boundary = Literal["padded", "clear"]


class Keyed(ABC):
    """Its fields are its keys, which stay in the enclave."""

    kind: ClassVar[str]

    @property
    def keys(self) -> dict[str, Tensor]:
        return dict(vars(self))

    @property
    @abstractmethod
    def size(self) -> int:
        """What the customer is told of it, besides its kind."""

    @abstractmethod
    def flops(self, width: int) -> float:
        """The enclave's, for one token."""


class Step(Keyed):
    """An invertible map of a matrix's inputs or of its outputs. Every method works on the last axis."""

    @abstractmethod
    def hide(self, weights: Tensor) -> Tensor: ...

    @abstractmethod
    def undo(self, product: Tensor) -> Tensor:
        """The true outputs, from those of a matrix whose outputs were hidden."""

    def feed(self, inputs: Tensor) -> Tensor:
        """What to give a matrix whose inputs were hidden. For an orthogonal map, that is the same map."""
        return self.hide(inputs)


class Mask(Keyed):
    """What is added to a matrix before any step. The enclave subtracts its product."""

    @abstractmethod
    def added_to(self, matrix: Tensor) -> Tensor: ...

    @abstractmethod
    def subtracted(self, product: Tensor, inputs: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Scale(Step):
    factors: Tensor
    """One for each entry, or one for all."""
    kind = "scale"

    @property
    def size(self) -> int:
        return self.factors.numel()

    def flops(self, width: int) -> float:
        return width

    def hide(self, weights: Tensor) -> Tensor:
        return weights * self.factors.to(weights)

    def undo(self, product: Tensor) -> Tensor:
        return product / self.factors.to(product)

    def feed(self, inputs: Tensor) -> Tensor:
        return self.undo(inputs)


@dataclass(frozen=True, eq=False)
class Permute(Step):
    order: Tensor
    """Place i gets the entry `order[i]`."""
    kind = "permute"

    @classmethod
    def drawn(cls, width: int, generator: torch.Generator) -> Permute:
        return cls(torch.randperm(width, generator=generator, dtype=torch.int32))

    @property
    def size(self) -> int:
        return len(self.order)

    def flops(self, width: int) -> float:
        return 0

    def hide(self, weights: Tensor) -> Tensor:
        return weights.index_select(-1, self.order.to(weights.device))

    def undo(self, product: Tensor) -> Tensor:
        return product.index_select(-1, self.order.to(product.device).argsort())


@dataclass(frozen=True, eq=False)
class Reflect(Step):
    """Householder's I - 2 u u^T."""

    normal: Tensor
    """u, of length 1."""
    kind = "reflect"

    @property
    def size(self) -> int:
        return len(self.normal)

    def flops(self, width: int) -> float:
        return 4 * width

    def hide(self, weights: Tensor) -> Tensor:
        normal = self.normal.to(weights)
        return weights - 2 * (weights @ normal)[..., None] * normal

    def undo(self, product: Tensor) -> Tensor:
        return self.hide(product)


@dataclass(frozen=True, eq=False)
class Mix(Step):
    """Each run of entries is multiplied by a small matrix of its own."""

    blocks: Tensor
    """`[groups, size, size]`."""
    kind = "mix"

    @property
    def size(self) -> int:
        return self.blocks.shape[-1]

    def flops(self, width: int) -> float:
        return 2 * self.size * width

    def hide(self, weights: Tensor) -> Tensor:
        return self._times(self.blocks, weights)

    def undo(self, product: Tensor) -> Tensor:
        return self._times(self.blocks.double().inverse(), product)

    def feed(self, inputs: Tensor) -> Tensor:
        return self._times(self.blocks.double().inverse().mT, inputs)

    def _times(self, blocks: Tensor, values: Tensor) -> Tensor:
        return torch.einsum("gij,...gj->...gi", blocks.to(values), values.unflatten(-1, (-1, self.size))).flatten(-2)


@dataclass(frozen=True, eq=False)
class Decoys(Step):
    """Each output gets one of some random rows added, and those rows follow as further outputs.

    They are released with the matrix, so only `chosen` is a key.
    """

    chosen: Tensor
    """Which decoy each output gets."""
    rows: Tensor | None = None
    """`[decoys, inputs]`."""
    kind = "decoys"

    @property
    def keys(self) -> dict[str, Tensor]:
        return {"chosen": self.chosen}

    @property
    def size(self) -> int:
        return 0 if self.rows is None else len(self.rows)

    def flops(self, width: int) -> float:
        return len(self.chosen)

    def hide(self, weights: Tensor) -> Tensor:
        assert self.rows is not None
        decoys = self.rows.T.to(weights)
        return torch.cat([weights + decoys.index_select(-1, self.chosen.to(weights.device)), decoys], -1)

    def undo(self, product: Tensor) -> Tensor:
        count = len(self.chosen)
        return product[..., :count] - product[..., count:].index_select(-1, self.chosen.to(product.device))

    def feed(self, inputs: Tensor) -> Tensor:
        raise ValueError("Decoys hide outputs. Move them from `inputs` to `outputs`.")


@dataclass(frozen=True, eq=False)
class LowRank(Mask):
    left: Tensor
    """`[outputs, rank]`."""
    right: Tensor
    """`[rank, inputs]`."""
    kind = "low-rank"

    @property
    def size(self) -> int:
        return len(self.right)

    def flops(self, width: int) -> float:
        return 2 * (self.left.numel() + self.right.numel())

    def added_to(self, matrix: Tensor) -> Tensor:
        return matrix + self.left.to(matrix) @ self.right.to(matrix)

    def subtracted(self, product: Tensor, inputs: Tensor) -> Tensor:
        return product - inputs @ self.right.to(inputs).T @ self.left.to(inputs).T


@dataclass(frozen=True, eq=False)
class Sparse(Mask):
    places: Tensor
    """Of the entries, in the matrix's row-major order."""
    values: Tensor
    kind = "sparse"

    @property
    def size(self) -> int:
        return len(self.places)

    def flops(self, width: int) -> float:
        return 2 * self.size

    def added_to(self, matrix: Tensor) -> Tensor:
        return matrix.flatten().index_add(0, self.places.to(matrix.device), self.values.to(matrix)).view(matrix.shape)

    def subtracted(self, product: Tensor, inputs: Tensor) -> Tensor:
        return product - inputs @ self.added_to(inputs.new_zeros(product.shape[-1], inputs.shape[-1])).T


class Offloaded:
    """One weight in disguise. The release and its recovery both follow from these steps, so they always agree."""

    def __init__(
        self,
        matrix: Tensor,
        *,
        mask: Mask | None = None,
        inputs: Sequence[Step] = (),
        outputs: Sequence[Step] = (),
        boundary: Boundary = "padded",
        transfers: Sequence[int] | None = None,
        pad_rank: int | None = None,
        projections: Sequence[Tensor] = (),
    ) -> None:
        """`matrix` has a row for each output. It gets the `mask`, then the steps of `inputs`, then those of `outputs`.

        `transfers` has the width of each vector that crosses the boundary for one token: by default the input and the
        product. With none, its keys cancel against its neighbours', and the enclave does no work for it. Only such a
        weight may be a vector or the head. Pads are fresh, or with `pad_rank` are sums of that many stored ones.
        `projections` tells attacks the rows of each projection of a fused matrix, if its keys keep those apart.
        """
        if boundary not in ("padded", "clear"):
            raise ValueError(f"boundary can't be {boundary!r}. Give 'padded' or 'clear'.")
        self.mask, self.inputs, self.outputs = mask, tuple(inputs), tuple(outputs)
        self.boundary, self.pad_rank, self.shape = boundary, pad_rank, tuple(matrix.shape)
        self.projections = tuple(projections)
        self.given = weights_digest([("", matrix)])
        """A hash of `matrix`, which need not be the victim's."""
        public = mask.added_to(matrix.float()) if mask else matrix.float()
        for step in self.inputs:
            public = step.hide(public)
        for step in self.outputs:
            public = step.hide(public.T).T
        self.public = public.to(matrix.dtype, copy=True).contiguous()
        self.transfers = tuple(self.public.shape[::-1] if transfers is None else transfers)

    @property
    def keyed(self) -> list[tuple[str, Keyed]]:
        """Each step and the mask, with where it acts."""
        sides: dict[str, Sequence[Keyed]] = {"inputs": self.inputs, "outputs": self.outputs}
        sides["mask"] = [self.mask] if self.mask else []
        return [(side, keyed) for side, found in sides.items() for keyed in found]


KINDS: dict[str, type[Keyed]] = {kind.kind: kind for kind in (Scale, Permute, Reflect, Mix, Decoys, LowRank, Sparse)}
