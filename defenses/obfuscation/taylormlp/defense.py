from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import linear

from bench import (
    MLP,
    Context,
    Defense,
    Deployment,
    InputError,
    NotApplicable,
    Query,
    Replacement,
    Victim,
    activate,
    find_mlp,
    taylor_coefficients,
)

from .series import TaylorSeriesMLP


class TaylorMLP(Defense):
    """Release Taylor coefficients in place of K columns of every MLP's down projection, and their units' biases.

    "Secured Weight Release for Large Language Models via Taylor Expansion", section 3 and appendix D. An MLP computes
    W Act(z + b) + c with z = V x. Calibration gives each unit's range of z, and z0 is its midpoint. The K units of
    smallest range are served from Theta_n = W Act^(n)(z0 + b) / n!, without their W and b, and more slowly.
    """

    name = "taylormlp"
    paper = (
        "Secured Weight Release for Large Language Models via Taylor Expansion "
        "(EMNLP 2024, https://aclanthology.org/2024.emnlp-main.393/)"
    )
    claim = "The weights can't be rebuilt from the released coefficients, and accuracy is kept."

    order: NonNegativeInt = 8
    """N, the highest order of the series."""
    columns: PositiveInt | None = None
    """K, the units protected in each MLP. By default a quarter of them, and at least the hidden size."""
    tokens: int = Field(default=65_536, ge=2)
    """How many tokens calibrate the ranges: half prose, half samples of the query mix."""
    drop: bool = True
    """Leave out the orders above `far_order` wherever |z - z0| > `radius`, as the authors' code does."""
    far_order: NonNegativeInt = 4
    """The highest order that `drop` keeps far from z0."""
    radius: PositiveFloat = 2.5
    """Where `drop` begins."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of the released coefficients."""

    def protect(self, victim: Victim, context: Context) -> Deployment:
        anatomy = victim.anatomy
        mlps = [find_mlp(anatomy, layer) for layer in range(anatomy.num_layers)]
        counts = [self.count(len(mlp.activated.rows), anatomy.hidden_size) for mlp in mlps]
        text = self.calibration_text(context)
        check_form(victim, context, mlps, text[0])
        ranges = context.ranges(text, [mlp.activated.module for mlp in mlps])
        masks, replaced = {}, {}
        for mlp, k in zip(mlps, counts, strict=True):
            low, high = ranges[mlp.activated.module][:, mlp.activated.rows]  # Of z + b.
            narrowest = (high - low).argsort(stable=True)
            replaced[mlp.module] = self.expand(victim, mlp, narrowest, k, midpoint=(low + high) / 2)
            masks[mlp.down.weight] = torch.zeros(anatomy.shapes[mlp.down.weight], dtype=torch.bool)
            mlp.down.upright(masks[mlp.down.weight])[:, narrowest[:k]] = True
            if bias := mlp.activated.bias:
                masks[bias] = torch.zeros(anatomy.shapes[bias], dtype=torch.bool)
                masks[bias][mlp.activated.rows[narrowest[:k]]] = True
        notes = {"columns": max(counts), "calibration_tokens": sum(map(len, text))}
        return Deployment(masks=masks, replaced=replaced, notes=notes, scheme=TaylorMLP.name)

    def expand(self, victim: Victim, mlp: MLP, units: Tensor, k: int, midpoint: Tensor) -> Replacement:
        """Build the module that serves the first `k` of `units` by their series (the paper's Algorithm 1)."""
        (v, b), (w, c) = mlp.activated.read(victim.weights), mlp.down.read(victim.weights)
        v, b, w = v[units], b[units], w[:, units]
        z0 = midpoint[units[:k]].to(b.device) - b[:k]
        series = taylor_coefficients(mlp.activation, z0.double() + b[:k], self.order)
        theta = torch.stack([(w[:, :k] * term).to(getattr(torch, self.dtype)) for term in series])
        # A slice would keep the protected values in its storage, so the public ones are cloned.
        public = {"units": units[:k], "z0": z0, "theta": theta, "open_b": b[k:].clone(), "open_w": w[:, k:].clone()}
        if mlp.linear:
            public["up"], public["up_bias"] = (tensor[units] for tensor in mlp.linear.read(victim.weights))
        radius = self.radius if self.drop else None
        options = {"activation": mlp.activation, "far_order": self.far_order, "radius": radius}
        return Replacement(TaylorSeriesMLP, options, {**public, "v": v, "c": c})

    def count(self, units: int, hidden_size: int) -> int:
        """Return K for an MLP with this many units."""
        if self.columns and self.columns > units:
            raise InputError(f"columns is {self.columns}, but this model's MLPs have {units} units. Lower it.")
        return self.columns or min(max(units // 4, hidden_size), units)

    def calibration_text(self, context: Context) -> list[Query]:
        """Return prose and query samples in equal parts.

        The series diverges outside the calibrated range, so it must see both kinds of text that it will serve.
        """
        half = self.tokens // 2
        samples = context.samples(half // 8 + 1)  # Few samples are shorter than 8 tokens.
        fitting = sum(total <= half for total in accumulate(map(len, samples)))
        return [*context.prose(half), *samples[: max(fitting, 1)]]


def check_form(victim: Victim, context: Context, mlps: Sequence[MLP], text: Query) -> None:
    """Raise `NotApplicable` unless each MLP computes what the series assumes.

    Some families scale or normalise inside the MLP, and the series would silently serve another function.
    """
    (seen,) = context.activations([Query(text.ids[:8])], [mlp.module for mlp in mlps])
    for mlp in mlps:
        x, expected = seen[mlp.module]
        hidden = activate(mlp.activation, linear(x, *mlp.activated.read(victim.weights)))
        if mlp.linear:
            hidden = hidden * linear(x, *mlp.linear.read(victim.weights))
        error = (linear(hidden, *mlp.down.read(victim.weights)) - expected).float().norm(dim=-1)
        if (error / expected.float().norm(dim=-1)).median() > max(1e-3, 8 * torch.finfo(x.dtype).eps):
            raise NotApplicable(f"{mlp.module} computes more than W Act(V x + b) + c, or its gated form")
