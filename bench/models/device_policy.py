"""How work is laid out on each kind of device. No choice here changes a figure by more than rounding."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class DevicePolicy:
    """The sizes and methods that suit one kind of device."""

    accelerator: bool
    """Whether the device has memory of its own and queues its work, so that each read by the host is a wait."""
    logits_at_once: int
    """The most logits that are held at once, as rows times the size of the vocabulary."""


CPU = DevicePolicy(accelerator=False, logits_at_once=2**24)
GPU = DevicePolicy(accelerator=True, logits_at_once=2**28)


def policy_for(device: torch.device | str) -> DevicePolicy:
    """Return the policy of a device. Every device but a CPU is treated as a GPU."""
    return CPU if str(device).startswith("cpu") else GPU
