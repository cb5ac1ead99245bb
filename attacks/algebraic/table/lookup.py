"""Turning a replica's bottom into a look-up table: embeddings that hold the outputs, and layers that pass them on."""

import torch
from torch import Tensor

from bench import EMBED, Batch, Part, Query, Replica, Target

from ..least_squares import pseudo_inverse

EMBEDDING = Part(EMBED, EMBED)


def blank(target: Target, replica: Replica, names: list[str]) -> None:
    """Zero these matrices and make these norms neutral, so that their layers pass their input through."""
    anatomy = target.anatomy
    for name in names:
        replica.load({name: torch.full(anatomy.shapes[name], anatomy.neutral.get(name, 0.0), device=replica.device)})


def is_fully_secured(target: Target, part: Part) -> bool:
    """Whether the deployment shows nothing of the weights of the part's layers."""
    return set(_layer_weights(target, part)) <= set(target.secured) - {*target.masks, *target.released}


def is_unknown(target: Target, replica: Replica, part: Part) -> bool:
    """Whether no earlier step has learnt anything of such layers either, so that blanking them loses nothing."""
    return is_fully_secured(target, part) and all(replica.status[n] == "random" for n in _layer_weights(target, part))


def _layer_weights(target: Target, part: Part) -> list[str]:
    return target.anatomy.layer_weights(range(max(part.first, 0), min(part.last + 1, target.anatomy.num_layers)))


class Lookup:
    """Edits a replica so that its layers up to `last` put out `embedding @ map + offsets[position]`.

    The map and the offsets are measured on the replica.
    """

    @torch.no_grad()
    def __init__(self, target: Target, replica: Replica, last: int, positions: int) -> None:
        anatomy = target.anatomy
        self._target, self._replica, self._tokens = target, replica, anatomy.token_matrix
        self.part = Part(EMBED, last)
        replica.untie()
        known = anatomy.head_matrix if self._tokens in target.secured else self._tokens
        self.original = replica.copy_of([known])[known]
        """The embeddings as they were. Where they are secured, the head's rows say the most about each token."""
        vectors = [name for name in anatomy.embedding_weights if name in anatomy.neutral]
        unknown = [name for name in anatomy.embedding_weights if name in target.secured and name != self._tokens]
        learned_positions = [name for name in unknown if "Embedding" in anatomy.module_types[name.rpartition(".")[0]]]
        blank(target, replica, [*anatomy.layer_weights(range(last + 1)), *vectors, *learned_positions])
        self.norm = self._last_norm()
        """The last norm that the bottom's output must pass through, if there is one."""

        width, probes = self.original.shape[1], self.original.new_zeros(self.original.shape)
        replica.load({self._tokens: probes})
        self.offsets = replica.run(EMBEDDING, Batch([Query((0,) * positions)]))
        count = 1 if width == anatomy.hidden_size else width
        probes[:count] = torch.eye(count, width)
        replica.load({self._tokens: probes})
        batch = Batch(Query((token,)) for token in range(count))
        found = replica.run(EMBEDDING, batch) - self.offsets[0]
        if not self.norm:  # A layer may scale all that passes.
            gain = replica.run(self.part, batch).norm() / replica.run(EMBEDDING, batch).norm()
            found, self.offsets = gain * found, gain * self.offsets
        self._inverse = 1 / found.norm() if count == 1 else pseudo_inverse(target.meter, found).float()

    def as_rows(self, states: Tensor) -> Tensor:
        """Convert output states, or changes to them, into the embeddings that produce them."""
        if self._inverse.ndim == 0:
            return states * self._inverse
        self._target.meter.charge(2.0 * len(states) * self._inverse.numel())
        return states @ self._inverse

    def write(self, rows: Tensor, common: Tensor) -> None:
        """Set the embeddings so that each token puts out its row, plus its position's offset.

        `common` holds the token ids of some ordinary text.
        """
        self._shift, self._spread = torch.zeros_like(rows[0]), torch.ones_like(rows[0])
        if self.norm:  # Each coordinate's mean and spread would be lost in the norm, so the norm puts them back.
            usual, anatomy = rows[common] + self.offsets.mean(0), self._target.anatomy
            if (bias := f"{self.norm}.bias") in anatomy.shapes:
                self._shift = usual.mean(0)
                self._replica.load({bias: self._shift})
            self._spread = (usual - self._shift).square().mean(0).sqrt().clamp_min(1e-12)
            scale = f"{self.norm}.weight"
            self._replica.load({scale: self._spread - 1 + anatomy.neutral[scale]})
        self._replica.load({self._tokens: self._embedded(rows, self.offsets.mean(0))})

    def write_first(self, token: int, state: Tensor) -> Tensor:
        """Make the token put out this state in the first position, and return its previous embedding."""
        return self.swap(token, self._embedded(state[None] - self.offsets[0], self.offsets[0])[0])

    @torch.no_grad()
    def swap(self, token: int, row: Tensor) -> Tensor:
        """Replace a token's embedding, and return the previous one."""
        embeddings = self._replica.weights[self._tokens]
        before, embeddings[token] = embeddings[token].clone(), row
        return before

    def _embedded(self, rows: Tensor, offset: Tensor) -> Tensor:
        return self.as_rows((rows + offset - self._shift) / self._spread - offset if self.norm else rows)

    def _last_norm(self) -> str | None:
        """Find the last norm that the residual stream itself passes through, if there is one."""
        anatomy, replica, batch = self._target.anatomy, self._replica, Batch([Query((3,))])
        names = [*anatomy.embedding_weights, *anatomy.layer_weights([self.part.last] * (self.part.last > EMBED))]
        before = replica.run(self.part, batch)
        for name in reversed([name for name in names if name in anatomy.neutral and name.endswith(".weight")]):
            replica.load({name: torch.full(anatomy.shapes[name], anatomy.neutral[name] + 1, device=replica.device)})
            doubled = replica.run(self.part, batch)
            blank(self._target, replica, [name])
            if torch.allclose(doubled, 2 * before, rtol=1e-3, atol=1e-6):
                return name.removesuffix(".weight")
        return None
