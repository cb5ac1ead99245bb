"""How work is laid out on each kind of device. No choice here changes a figure by more than rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class DevicePolicy:
    """The sizes and methods that suit one kind of device."""

    accelerator: bool
    """Whether the device has memory of its own and queues its work, so that each read by the host is a wait."""
    logits_at_once: int
    """The most logits that are held at once, as rows times the size of the vocabulary."""
    softmax_values: int
    """How many logits an uncompiled loss handles at a time. On a CPU they should stay in the processor's cache."""
    scoring_tokens: int
    """The most tokens in one pass of scoring."""
    pass_tokens: int
    """The most tokens in one pass of training or querying. An accelerator's free memory may allow fewer."""
    recent_answer_bytes: int
    """How many bytes of the served model's latest answers stay in the device's memory."""
    trial_bytes: float
    """How many bytes of the weights that `Replica.trial` saves stay on the device. The rest go to the host."""
    compile_from_seconds: float
    """A training stage is compiled if it would otherwise go on for this long."""
    compile_backend: str = "inductor"


CPU = DevicePolicy(
    accelerator=False,
    logits_at_once=2**24,
    softmax_values=2**18,
    scoring_tokens=512,
    pass_tokens=1024,
    recent_answer_bytes=2**25,
    trial_bytes=math.inf,
    compile_from_seconds=math.inf,
)
# On an H100, a layer compiled in 6 to 10 seconds, and a plain loop then ran 1.3 to 1.5 times as fast. A stage needs
# about three versions of a layer (served, trained and frozen), and the loss.
GPU = DevicePolicy(
    accelerator=True,
    logits_at_once=2**28,
    softmax_values=2**26,
    scoring_tokens=8192,
    pass_tokens=2**15,
    recent_answer_bytes=2**29,
    trial_bytes=2**31,
    compile_from_seconds=120,
)


def policy_for(device: torch.device | str) -> DevicePolicy:
    """Return the policy of a device. Every device but a CPU is treated as a GPU."""
    return CPU if str(device).startswith("cpu") else GPU


def free_memory(device: torch.device) -> float:
    """Return the bytes that new tensors can take on an accelerator, or infinity if the device doesn't say."""
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return math.inf
    return float(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep PyTorch from choosing cuDNN's attention within the block. Run every pass of a model inside it.

    cuDNN builds a plan for each new shape, which takes far longer than the pass, and nearly every pass has a new shape.
    """
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)
