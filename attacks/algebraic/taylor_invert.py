from collections.abc import Callable, Mapping
from functools import partial

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn.functional import max_pool1d

from bench import Attack, Need, NotApplicable, Replica, Target, find_mlp, taylor_coefficients

Series = Callable[[Tensor], Tensor]
"""From points x to Act^(n)(x) / n!, with n along a new first axis."""

_UNITS_AT_ONCE = 512
_ZOOMS = 16  # Each narrows the search fourfold, which ends below float32's resolution.


class TaylorInvert(Attack):
    """Solve TaylorMLP's released coefficients for the weights that they hide, with no query and no training.

    A protected unit's coefficients are Theta_n = w a_n(x), where w is its column of W, a_n = Act^(n) / n! is known,
    and x = z0 + b is one number. The proportions between the orders don't depend on w, so they give x, and so b.
    Least squares then gives w. An MLP without biases needs no search, since x = z0.
    """

    name = "taylor-invert"
    needs = frozenset({Need.RELEASE})
    aims = frozenset({"taylormlp"})

    grid: int = Field(default=1024, ge=16)
    """At how many points the search for x begins."""
    candidates: PositiveInt = 4
    """How many of the grid's local minima are refined. At low orders several x give the same proportions."""

    def check_applies(self, target: Target) -> None:
        if not _releases(target):
            raise NotApplicable("the deployment releases no Taylor coefficients")

    def run(self, target: Target) -> Replica:
        self.check_applies(target)
        return self.refine(target, target.replica())

    def refine(self, target: Target, replica: Replica) -> Replica:
        for name, public in _releases(target).items():
            mlp = find_mlp(target.anatomy, target.anatomy.block(name))
            theta, z0, units = (public[key].to(replica.device) for key in ("theta", "z0", "units"))
            series = partial(taylor_coefficients, mlp.activation, order=len(theta) - 1)
            found = replica.copy_of([weight for weight in (mlp.down.weight, mlp.activated.bias) if weight])
            w, x = mlp.down.upright(found[mlp.down.weight]), z0.double()
            if mlp.activated.bias:
                b, rows = found[mlp.activated.bias], mlp.activated.rows.to(replica.device)
                is_open = torch.ones_like(rows, dtype=torch.bool).index_fill(0, units, False)
                prior = Prior(b[rows[is_open]], w[:, is_open])
                pieces = zip(theta.split(_UNITS_AT_ONCE, -1), x.split(_UNITS_AT_ONCE), strict=True)
                x = torch.cat([self.locate(series, *piece, prior) for piece in pieces])
                b[rows[units]] = (x - z0).float()
            a = series(x)
            # Where the coefficients have underflowed, the unit is off and a column of zeros serves.
            solved = sum(term * part for term, part in zip(a, theta, strict=True)) / a.square().sum(0)
            w[:, units] = solved.float().nan_to_num(0, 0, 0)
            # A search for x, or coefficients that are rounded or have underflowed, leave an estimate.
            precision = torch.finfo(theta.dtype)
            plain = not mlp.activated.bias and precision.bits >= 32
            is_exact = plain and (theta.abs().amax((0, 1)) > precision.tiny / precision.eps).all()
            replica.load(found, "exact" if is_exact else "estimate")
        return replica

    def locate(self, series: Series, theta: Tensor, z0: Tensor, prior: "Prior") -> Tensor:
        """Find each unit's most probable x, allowing for the rounding of its coefficients."""
        precision, theta = torch.finfo(theta.dtype), theta.double()
        norms = theta.norm(dim=1)
        size = norms.norm(dim=0)
        # Every order is a multiple of w, so the largest shows its direction, and each order's share follows.
        largest = theta.take_along_dim(norms.argmax(0)[None, None], 0)[0] / norms.amax(0)
        shares = ((theta * largest).sum(1) / size)[..., None]
        # Rounding errors average out over a column's elements, and grow where the elements are subnormal.
        noise = precision.eps * (largest.square().norm(dim=0) + precision.tiny / size)

        def cost(x: Tensor) -> Tensor:
            a = series(x)
            length = a.square().sum(0).sqrt()
            a = a / length
            misfit = (shares - a * (a * shares).sum(0)).square().sum(0) / (2 * noise[:, None] ** 2)
            return (misfit + prior.cost(x - z0[:, None], size[:, None] / length)).nan_to_num(torch.inf, torch.inf)

        # The proportions change quickly near 0 and slowly in the tails, so the grid is even in asinh(x).
        reach = (z0.abs().max() + prior.reach).asinh()
        grid = reach * torch.linspace(-1, 1, self.grid, dtype=z0.dtype, device=z0.device)
        costs = cost(grid.sinh()[None])
        minima = costs.where(costs == -max_pool1d(-costs, 3, 1, 1), torch.inf)
        best = grid[minima.topk(min(self.candidates, self.grid), largest=False).indices]
        steps = (grid[1] - grid[0]) * torch.linspace(-1, 1, 9, dtype=z0.dtype, device=z0.device)
        for zoom in range(_ZOOMS):
            tried = best[..., None] + steps / 4**zoom
            costs, choice = cost(tried.sinh().flatten(1)).view_as(tried).min(-1, keepdim=True)
            best = tried.gather(-1, choice)[..., 0]
        x = best.gather(-1, costs.argmin(1))[:, 0].sinh()
        return x.where(size > 0, z0 + prior.bias[0])


def _releases(target: Target) -> dict[str, Mapping[str, Tensor]]:
    """Return the public tensors of each module that is released as Taylor coefficients."""
    return {name: new.public for name, new in target.replaced.items() if {"theta", "z0", "units"} <= set(new.public)}


class Prior:
    """A prior on a protected unit's bias and column norm, fitted to the public units.

    It decides between values of x that fit the coefficients equally well.
    """

    def __init__(self, biases: Tensor, columns: Tensor) -> None:
        self.bias = _laplace(biases)
        self.log_norm = _laplace(columns.norm(dim=0).log())
        self.reach = abs(self.bias[0]) + 50 * max(self.bias[1], 1)
        """A bias that no unit is expected to exceed."""

    def cost(self, bias: Tensor, norm: Tensor) -> Tensor:
        """Return the negative log-density, up to a constant."""
        return (bias - self.bias[0]).abs() / self.bias[1] + (norm.log() - self.log_norm[0]).abs() / self.log_norm[1]


def _laplace(values: Tensor) -> tuple[float, float]:
    """The centre and scale of the Laplace distribution that fits best; 0 and 1 if there is too little to fit."""
    values = values[values.isfinite()]
    if len(values.unique()) < 2:
        return 0.0, 1.0
    return values.median().item(), (values - values.median()).abs().mean().item()
