"""Weight obfuscation: `Offloaded`, which releases a matrix in disguise, and the keyed steps and masks that it uses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from bench.common.checksums import checksums
from bench.models.sampling_mode import outside_cipher_mode

Boundary = Literal["padded", "clear"]


class Keyed(ABC):
    """The base class of steps and masks. Its fields are its secret keys, which stay in the enclave."""

    kind: ClassVar[str]

    @property
    def keys(self) -> dict[str, Tensor]:
        return dict(vars(self))

    @property
    @abstractmethod
    def size(self) -> int:
        """The one number that the customer knows of it, such as a mask's rank."""

    @abstractmethod
    def flops(self, width: int) -> float:
        """Return the FLOPs that it costs the enclave for one token, on vectors of this width."""


class DisguiseStep(Keyed):
    """An invertible linear map that disguises a matrix's inputs or outputs. Its methods work on the last axis."""

    @abstractmethod
    def hide(self, weights: Tensor) -> Tensor:
        """Apply the map to the weights."""

    @abstractmethod
    def undo(self, product: Tensor) -> Tensor:
        """Recover the true outputs from the outputs of a matrix whose output side was disguised."""

    def feed(self, inputs: Tensor) -> Tensor:
        """Map true inputs to the inputs for a matrix whose input side was disguised.

        The default is right for an orthogonal map.
        """
        return self.hide(inputs)


class Mask(Keyed):
    """A secret matrix that is added to a weight before any step. The enclave subtracts its share of the product."""

    @abstractmethod
    def added_to(self, matrix: Tensor) -> Tensor:
        """Return the matrix plus the mask."""

    @abstractmethod
    def subtracted(self, product: Tensor, inputs: Tensor) -> Tensor:
        """Return `product` minus the mask's product with `inputs`."""


@dataclass(frozen=True, eq=False)
class Scale(DisguiseStep):
    """A step that multiplies each input or output by a secret factor."""

    factors: Tensor
    """One factor for each input or output, or a single factor for all."""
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
class Permute(DisguiseStep):
    """A step that reorders the inputs or outputs by a secret permutation."""

    order: Tensor
    """Place i gets the element `order[i]`."""
    kind = "permute"

    @classmethod
    def drawn(cls, width: int, generator: torch.Generator) -> Permute:
        """Draw a random permutation of `width` elements."""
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
class Reflect(DisguiseStep):
    """A step that applies the Householder reflection I - 2 u u^T, for a secret unit vector u."""

    normal: Tensor
    """The unit vector u."""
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
class Mix(DisguiseStep):
    """A step that multiplies each group of consecutive inputs or outputs by its own small secret matrix."""

    blocks: Tensor
    """`[groups, size, size]`."""
    kind = "mix"

    @property
    def size(self) -> int:
        return self.blocks.shape[-1]

    def flops(self, width: int) -> float:
        return 2 * self.size * width

    def hide(self, weights: Tensor) -> Tensor:
        return self._multiply(self.blocks, weights)

    def undo(self, product: Tensor) -> Tensor:
        return self._multiply(self.blocks.double().inverse(), product)

    def feed(self, inputs: Tensor) -> Tensor:
        return self._multiply(self.blocks.double().inverse().mT, inputs)

    def _multiply(self, blocks: Tensor, values: Tensor) -> Tensor:
        return torch.einsum("gij,...gj->...gi", blocks.to(values), values.unflatten(-1, (-1, self.size))).flatten(-2)


@dataclass(frozen=True, eq=False)
class Decoys(DisguiseStep):
    """A step that adds one of several random rows to each row of the matrix, and appends those random rows.

    The random rows are released with the matrix, so only `chosen` is secret.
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
    """A mask that is the product `left @ right`."""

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
    """A mask that adds `values` to a few elements of the matrix."""

    places: Tensor
    """The elements' indices in the flattened matrix."""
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
    """A weight that is released in disguise: the customer's GPU multiplies by it, and the enclave undoes the disguise.

    The released matrix and the enclave's work are both derived from the same steps, so they always agree.
    """

    def __init__(
        self,
        matrix: Tensor,
        *,
        mask: Mask | None = None,
        inputs: Sequence[DisguiseStep] = (),
        outputs: Sequence[DisguiseStep] = (),
        boundary: Boundary = "padded",
        transfers: Sequence[int] | None = None,
        pad_rank: int | None = None,
        projections: Sequence[Tensor] = (),
        bounds: Mapping[str, tuple[float, float]] | None = None,
        rounded_to: torch.dtype | None = None,
    ) -> None:
        """Disguise an `[outputs, inputs]` matrix: add `mask`, then apply the steps in `inputs`, then `outputs`.

        `boundary` is "padded" if one-time pads hide the activations that leave the enclave, and "clear" if the customer
        sees them. Each pad is fresh, or with `pad_rank` is a combination of that many precomputed pads.
        `transfers` declares the width of each vector that enters or leaves the enclave for one token: by default the
        input and the product. Give `()` if the keys cancel against those of neighbouring weights, so that the host can
        run this one as it is. Only then may the weight be a vector or the head. The price counts what really crosses,
        and `bench check` fails if that is more often than was declared.
        `projections` tells attacks the rows of each projection in a fused matrix, if each is disguised separately.
        `bounds` tells attacks the public range from which keys are drawn, by the kind of step or mask: the sizes of the
        factors for "scale", and the elements of both factors for "low-rank". Give the defense's parameters, and never
        anything that is computed from the keys.
        `rounded_to` rounds the release to the values of a narrower dtype. It is still stored in the dtype of `matrix`.
        """
        if boundary not in ("padded", "clear"):
            raise ValueError(f"boundary can't be {boundary!r}. Give 'padded' or 'clear'.")
        self.mask, self.inputs, self.outputs = mask, tuple(inputs), tuple(outputs)
        self.boundary, self.pad_rank, self.shape = boundary, pad_rank, tuple(matrix.shape)
        self.projections, self.bounds = tuple(projections), dict(bounds or {})
        self._device = matrix.device
        self.given = self._checksum(matrix)
        """A hash of `matrix`, which need not be the victim's."""
        public = mask.added_to(matrix.float()) if mask else matrix.float()
        for step in self.inputs:
            public = step.hide(public)
        for step in self.outputs:
            public = step.hide(public.T).T
        self.rounded = rounded_to not in (None, matrix.dtype)
        """Whether the release has fewer digits than `matrix`'s dtype, so that the served model is not the victim."""
        public = public.to(rounded_to or matrix.dtype)
        self.public = public.to(matrix.dtype, copy=True, memory_format=torch.contiguous_format)
        self.transfers = tuple(self.public.shape[::-1] if transfers is None else transfers)

    def hides(self, matrix: Tensor) -> bool:
        """Return whether `matrix` is, bit for bit, the one that was disguised."""
        return self._checksum(matrix) == self.given

    @outside_cipher_mode()
    def _checksum(self, matrix: Tensor) -> str:
        return checksums([matrix.to(self._device)])[0]

    @property
    def keyed(self) -> list[tuple[str, Keyed]]:
        """Each step and the mask, paired with its side: "inputs", "outputs" or "mask"."""
        sides: dict[str, Sequence[Keyed]] = {"inputs": self.inputs, "outputs": self.outputs}
        sides["mask"] = [self.mask] if self.mask else []
        return [(side, keyed) for side, found in sides.items() for keyed in found]


KINDS: dict[str, type[Keyed]] = {kind.kind: kind for kind in (Scale, Permute, Reflect, Mix, Decoys, LowRank, Sparse)}


class Hint(NamedTuple):
    """What the customer knows of a step or a mask: its kind and size, but not its keys."""

    kind: str
    size: int
    """A mask's rank or number of elements, a group's size, or the number of decoys, factors or places."""
    key: int
    """Steps that share their keys have the same number."""
    bounds: tuple[float, float] | None = None
    """The range from which its keys were drawn, if the defense states one."""


@dataclass(frozen=True, eq=False)
class Disguised:
    """What an attack sees of an offloaded weight: the released matrix, and a hint for its mask and each step."""

    public: Tensor
    """The released matrix, as `[outputs, inputs]`."""
    mask: Hint | None
    inputs: tuple[Hint, ...]
    outputs: tuple[Hint, ...]
    boundary: Boundary
    projections: tuple[Tensor, ...] = ()
    """The rows of each projection that was disguised apart from the others, with an equal share of the mask's rank."""
