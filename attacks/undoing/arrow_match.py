import torch
from torch import Tensor

from bench import Disguised, Meter, Need, NotApplicable, Replica, Target, upright

from ..algebraic.linear_solve import solve_linear_parts
from ..from_base import filled_from_base
from ..learning.base_distill import BaseDistill
from .matching import Undoing, base_matrix, best_assignment, cosines, rescale_to_base, scales

Key = tuple[int, ...]
"""The permutations of one side of a matrix."""


class ArrowMatch(Undoing):
    """Match permuted rows and columns to the base's by their directions, and undo the scales.

    After ArrowMatch (Wang et al., "Game of Arrows", 2025), but by an assignment, and over all the matrices that share a
    permutation. With no base, tied embeddings show the permutation of the head, and so of all that shares it.
    """

    name = "arrow-match"
    needs = frozenset({Need.RELEASE})
    aims = frozenset({"coreguard", "translinkguard", "soter"})

    def handles(self, found: Disguised) -> bool:
        return not found.mask and {hint.kind for hint in found.inputs + found.outputs} <= {"scale", "permute"}

    def check_applies(self, target: Target) -> None:
        super().check_applies(target)
        if target.base is None and not (target.anatomy.tied and target.anatomy.head_matrix in target.offloaded):
            raise NotApplicable("neither a base nor a tied head shows what was permuted; name one with --base")

    def run(self, target: Target) -> Replica:
        replica = target.replica() if target.base is None else filled_from_base(target)
        names = [name for name, found in target.offloaded.items() if self.handles(found)]
        orders: dict[Key, Tensor] = {}
        # A matrix shows one of its permutations once the other is known.
        while scores := _scores(target, names, orders):
            orders |= {key: best_assignment(target.meter, score) for key, score in scores.items()}
        unordered = [n for n in names if any(key and key not in orders for key in _keys(target.offloaded[n]))]
        for name in (name for name in names if name in target.secured):
            found = target.offloaded[name]
            matrix = _in_order(found, orders)
            if name in unordered:
                matrix = torch.zeros_like(matrix)  # A zero matrix harms the model less than a shuffled one.
            elif target.base is not None:
                in_order = Disguised(matrix, None, found.inputs, found.outputs, found.boundary)
                matrix = self.undo(in_order, base_matrix(target, name).to(matrix.device), target.meter)
            replica.load({name: upright(target.anatomy, name, matrix)})
        solved = solve_linear_parts(target, replica, [p for p in target.parts if f"{p.module}.weight" in unordered])
        unknown = [name for name in unordered if name not in {f"{part.module}.weight" for part in solved}]
        return BaseDistill().distil(target, replica, unknown)

    def undo(self, found: Disguised, base: Tensor, meter: Meter) -> Tensor:
        """Remove the scales of a matrix whose rows and columns are already in order."""
        inputs, outputs = ([h.size for h in side if h.kind == "scale"] for side in (found.inputs, found.outputs))
        if not inputs and not outputs:
            return found.public
        matrix, shape = torch.atleast_2d(found.public), base.shape
        if max(inputs + outputs) == 1:
            return rescale_to_base(meter, matrix.reshape(1, -1), base.reshape(1, -1)).view(shape)
        if inputs:
            matrix = matrix / scales(meter, matrix, torch.atleast_2d(base), rounds=8)[1]
        return rescale_to_base(meter, matrix, torch.atleast_2d(base)).view(shape)


def _keys(found: Disguised) -> list[Key]:
    """Identify the permutations of the matrix's rows, and those of its columns."""
    return [tuple(hint.key for hint in side if hint.kind == "permute") for side in (found.outputs, found.inputs)]


def _in_order(found: Disguised, orders: dict[Key, Tensor]) -> Tensor:
    matrix = found.public.float()
    for axis, key in zip((0, -1), _keys(found), strict=True):
        matrix = matrix.index_select(axis, orders[key]) if key in orders else matrix
    return matrix


def _scores(target: Target, names: list[str], orders: dict[Key, Tensor]) -> dict[Key, Tensor]:
    """Score each released row or column against each true position, for every permutation that can be solved now."""
    scores: dict[Key, Tensor] = {}
    for name in names:
        found = target.offloaded[name]
        unknown = [(axis, key) for axis, key in enumerate(_keys(found)) if key and key not in orders]
        if len(unknown) == 1 and found.public.ndim == 2 and (known := _reference(target, name)) is not None:
            ((axis, key),), matrix = unknown, _in_order(found, orders)
            fits = cosines(target.meter, known.to(matrix.device).movedim(axis, 0), matrix.movedim(axis, 0))
            scores[key] = scores.get(key, 0) + fits.abs()
    return scores


def _reference(target: Target, name: str) -> Tensor | None:
    if name in target.public:
        return upright(target.anatomy, name, target.public[name]).float()
    return None if target.base is None else base_matrix(target, name)
