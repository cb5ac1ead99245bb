"""How fast a device runs a model of some shape, from a few seconds on a small one like it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from bench.models.cpu.matmul import equip, fast_products, matmul
from bench.models.hardware import fork_rng
from bench.runner.fit.outlook import Outlook

LAYERS, TOKENS, HEAD_SIZE = 4, (4, 96), 64
STEP_BYTES = 28
"""What a step of AdamW reads and writes for each weight."""


@dataclass(frozen=True)
class Speed:
    """FLOPs a second, and bytes a second."""

    inference: float
    training: float
    products: float
    """In float32, with nothing between them."""
    memory: float
    assumed: bool = False


ABSENT_GPU = Speed(4e14, 3e14, 4e13, 2e12, assumed=True)
"""For a GPU that isn't here: 30 to 40% of an H100's peak in bfloat16."""


def speed_of(outlook: Outlook) -> Speed:
    if outlook.device.startswith("cuda") and not torch.cuda.is_available():
        return ABSENT_GPU
    shape = outlook.shape
    width = max(min(shape.width, 1024 if outlook.device == "cpu" else 4096) // HEAD_SIZE, 1) * HEAD_SIZE
    return _measure(outlook.device, outlook.dtype, outlook.autocast, width, shape.mlp_width * width // shape.width)


@cache
def _measure(device: str, dtype: str, autocast: bool, width: int, mlp_width: int) -> Speed:
    from transformers import LlamaConfig, LlamaModel

    def seconds(work: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            work().sum().item()  # A GPU has finished once a value is back.
            times.append(time.perf_counter() - start)
        return sum(times[1:]) / 2

    def train() -> torch.Tensor:
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast):
            loss = net(ids, use_cache=False).last_hidden_state.square().mean()
        net.zero_grad()
        loss.backward()
        return loss

    sizes = {"hidden_size": width, "intermediate_size": mlp_width, "num_attention_heads": width // HEAD_SIZE}
    with fork_rng(), torch.device(device):
        net = LlamaModel(LlamaConfig(vocab_size=8, num_hidden_layers=LAYERS, **sizes))
        ids, matrix = torch.randint(8, TOKENS), torch.randn(width, width)
    weights = sum(weight.numel() for weight in net.parameters())
    flops, optimizer = 2.0 * weights * ids.numel(), torch.optim.AdamW(net.parameters(), fused=True)
    training = 3 * flops / seconds(train)
    memory = STEP_BYTES * weights / seconds(lambda: optimizer.step() or ids)
    equip(net.to(getattr(torch, dtype)).requires_grad_(False))
    with fast_products():
        inference = flops / seconds(lambda: net(ids, use_cache=False).last_hidden_state)
    return Speed(inference, training, 2 * width**3 / seconds(lambda: matmul(matrix, matrix)), memory)
