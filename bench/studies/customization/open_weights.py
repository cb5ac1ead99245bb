"""A copy of the served model in which only what the defense leaves public can be trained."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from bench.common.errors import InputError
from bench.common.hashing import derive_seed
from bench.models.inference.predictor import Predictor
from bench.models.inference.transforms import Prefixes
from bench.models.weights import copy_with_weights, weights_digest
from bench.serving.served import ServedModel
from bench.studies.customization.trainers import ANSWER_POSITIONS

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class OpenCopy:
    """A copy of the served model. It has its own tensors for the public weights, and shares all the others."""

    def __init__(self, served: ServedModel) -> None:
        self._served, source, anatomy = served, served.predictor.net, served.anatomy
        # What runs inside the secured part can be read at most, and not written.
        whole = [name for name, mask in served.secured.items() if mask is None]
        read_only = {anatomy.canonical[name] for name in [*whole, *served.deployment.enclosed]}
        original = [
            name for name, _ in source.named_parameters() if name in anatomy.shapes and not served.is_replaced(name)
        ]
        self.open = [name for name in original if name not in read_only]
        self._masks = {name: mask for name in self.open if (mask := served.secured.get(name)) is not None}
        self._secured = [name for name in original if name in served.secured]
        self.net: PreTrainedModel = copy_with_weights(
            source, {name: source.get_parameter(name).clone() for name in self.open}
        )

    @property
    def predictor(self) -> Predictor:
        return replace(self._served.predictor, net=self.net)

    @property
    def trainable(self) -> int:
        """The number of parameters that training can change."""
        return sum(w.numel() for w in self.net.parameters() if w.requires_grad) - sum(
            int(mask.sum()) for name, mask in self._masks.items() if self.net.get_parameter(name).requires_grad
        )

    def secured_digest(self) -> str:
        """Hash the secured values in this copy."""
        weights = ((name, self.net.get_parameter(name)) for name in self._secured)
        return weights_digest(
            (name, w[self._masks[name].to(w.device)] if name in self._masks else w) for name, w in weights
        )

    def to_float32(self) -> None:
        """Hold the whole copy in float32, so that it can train without autocast. It then shares no weight."""
        weights = {name: weight.float() for name, weight in self.net.named_parameters()}
        self.net = copy_with_weights(self.net, weights).to(torch.float32)

    def unfreeze(self) -> None:
        """Make all the public weights trainable, in float32."""
        for name in self.open:
            weight = self.net.get_parameter(name)
            weight.data = weight.data.float()
            weight.requires_grad_(True)

    def add_adapters(self, rank: int, alpha: float, dropout: float, quantise: bool) -> None:
        """Add LoRA to each wholly public matrix of the decoder layers. `quantise` first cuts them to 4 bits (QLoRA)."""
        from peft import LoraConfig, inject_adapter_in_model
        from transformers.pytorch_utils import Conv1D

        anatomy, free = self._served.anatomy, set(self.open) - set(self._secured)
        modules = [
            name
            for name, module in self.net.named_modules()
            if isinstance(module, nn.Linear | Conv1D)
            and 0 <= anatomy.block(name) < anatomy.num_layers
            and all(weight in free for weight, _ in module.named_parameters(name))
        ]
        if not modules:
            return
        transposed = isinstance(self.net.get_submodule(modules[0]), Conv1D)
        if quantise:
            self._quantise(modules, transposed)
        adapters = {
            "r": rank,
            "lora_alpha": alpha,
            "lora_dropout": dropout,
            "fan_in_fan_out": transposed and not quantise,
        }
        inject_adapter_in_model(LoraConfig(target_modules=modules, **adapters), self.net)
        for weight in (weight for weight in self.net.parameters() if weight.requires_grad):
            weight.data = weight.data.float()

    def _quantise(self, modules: list[str], transposed: bool) -> None:
        try:
            from bitsandbytes.nn import Linear4bit, Params4bit
        except ImportError as error:
            raise InputError("QLoRA needs bitsandbytes. Install it, or semiopen-bench's extra `qlora`.") from error

        for name in modules:
            old = self.net.get_submodule(name)
            weight = (old.weight.T if transposed else old.weight).contiguous()
            new = Linear4bit(weight.shape[1], weight.shape[0], False, weight.dtype, quant_type="nf4")
            new.weight, new.bias = Params4bit(weight, False, quant_type="nf4", module=new), old.bias
            self.net.set_submodule(name, new.to(weight.device))
        self.net.is_loaded_in_4bit = True  # peft reads this flag to choose its 4-bit layers.

    @contextmanager
    def as_served(self, stream: int) -> Iterator[None]:
        """Within this context, apply the defense's transform to the logits, and keep the secured elements fixed.

        Afterwards the copy is in the served model's dtype again.
        """
        predictor, calls = replace(self._served.predictor, stream=stream), count()

        def transform(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            call, rows = next(calls), output.logits.flatten(0, -2).float()
            ids = args[0] if args else kwargs["input_ids"]
            texts, kept = ids.tolist(), ANSWER_POSITIONS.get()
            places = (torch.ones_like(ids) if kept is None else kept).nonzero().tolist()
            so_far = Prefixes([(texts[text], position + 1) for text, position in places])
            served = predictor.serve(rows, derive_seed(call) ^ torch.arange(len(rows)), so_far)
            output.logits = served.view(output.logits.shape)

        def restore(*_: Any) -> None:  # Weight decay moves elements that had no gradient.
            for name, mask in self._masks.items():
                weight, true = self.net.get_parameter(name), predictor.net.get_parameter(name)
                weight.data.copy_(true.where(mask.to(true.device), weight.data))

        def hide(mask: Tensor) -> Any:
            return lambda gradient: gradient.masked_fill(mask.to(gradient.device), 0)

        with ExitStack() as hooks:
            if predictor.transform:
                hooks.enter_context(self.net.register_forward_hook(transform, with_kwargs=True))
            hooks.enter_context(register_optimizer_step_post_hook(restore))
            for name, mask in self._masks.items():
                if (weight := self.net.get_parameter(name)).requires_grad:
                    hooks.enter_context(weight.register_hook(hide(mask)))
            yield
        for weight in self.net.eval().requires_grad_(False).parameters():
            if weight.is_floating_point():
                weight.data = weight.data.to(predictor.net.dtype)
        for name, served in predictor.net.named_buffers():
            self.net.get_buffer(name).data = served
