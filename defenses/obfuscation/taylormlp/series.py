import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from bench import Activation, activate


class TaylorSeriesMLP(nn.Module):
    """An MLP whose protected units put out sum_n Theta_n (z - z0)^n, with z = V x (equation 3 of the paper).

    Its tensors, in which the K protected units come first:

        units            [K]                the protected units' indices in the original MLP
        z0               [K]
        theta            [N + 1, width, K]
        v                [all units, width]
        open_b, open_w   the biases and down-projection columns of the other units
        c                [width]            the down projection's bias
        up, up_bias      in a gated MLP, the projection that multiplies each unit's activation
    """

    units: Tensor
    z0: Tensor
    theta: Tensor
    v: Tensor
    open_b: Tensor
    open_w: Tensor
    c: Tensor
    up: Tensor | None
    up_bias: Tensor | None

    def __init__(self, activation: Activation, far_order: int, radius: float | None, **tensors: Tensor) -> None:
        super().__init__()
        self.activation, self.far_order, self.radius = activation, far_order, radius
        # The series' terms are large and cancel, so they are summed in float32 whatever the model's dtype.
        for name, tensor in {"up": None, "up_bias": None, **tensors, "theta": tensors["theta"].float()}.items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        k = len(self.units)
        offset = linear(x, self.v[:k]).float() - self.z0
        hidden = activate(self.activation, linear(x, self.v[k:], self.open_b))
        power = torch.ones_like(offset)
        if self.up is not None:
            up = linear(x, self.up, self.up_bias)
            power, hidden = up[..., :k].float(), hidden * up[..., k:]
        output = linear(hidden, self.open_w, self.c).float()
        for order, theta in enumerate(self.theta):
            output = output + linear(power, theta)
            if order == self.far_order and self.radius is not None:
                power = power.masked_fill(offset.abs() > self.radius, 0)
            power = power * offset
        return output.to(x.dtype)
