"""Dequantises bitsandbytes checkpoints, since plugins need plain weights. Other methods raise `InputError`."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from bench.common.errors import InputError
from bench.models.loading.checkpoint import Stored, read_settings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

BITSANDBYTES = "bitsandbytes"
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
"""The files that show a quantisation method, for tools that don't record it in config.json."""
_FLOATS = {"F16", "BF16", "F32", "F64"}


def method_of(folder: Path) -> str | None:
    """Return the quantisation method that config.json declares, or None."""
    config = read_settings(folder / "config.json")
    if isinstance(config.get("quantization"), dict):
        return "MLX"
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    for part in parts:
        if stated := part.get("quantization_config") or part.get("compression_config"):
            if not isinstance(stated, dict):
                return str(stated)
            old_style = stated.get("load_in_4bit") or stated.get("load_in_8bit")
            return BITSANDBYTES if old_style else str(stated.get("quant_method") or "an unnamed method")
    return None


def check_method(folder: Path, name: str) -> None:
    """Raise `InputError` if config.json declares a quantisation that can't be undone here. No weights are needed."""
    method = method_of(folder)
    if method and method != BITSANDBYTES:
        raise refusal(name, method)
    if method and not find_spec(BITSANDBYTES):
        raise InputError(
            f"{name} is quantised with bitsandbytes, which is not installed. Run `pip install bitsandbytes`, or give "
            "--model the checkpoint that it was made from."
        )


def check_undeclared(folder: Path, name: str, tensors: Mapping[str, Stored]) -> None:
    """Raise `InputError` if the weights are quantised although config.json doesn't say so.

    transformers would cast such weights to floats and drop their scales.
    """
    packed = {t.dtype for key, t in tensors.items() if key.endswith("weight") and t.dtype not in _FLOATS}
    if packed and not method_of(folder):
        named = [method for file, method in SIDE_FILES.items() if (folder / file).exists()]
        raise refusal(name, named[0] if named else f"{min(packed)} weights")


def refusal(name: str, method: str) -> InputError:
    """Build the error for a model whose quantisation method is not supported."""
    return InputError(
        f"{name} is quantised ({method}), and only bitsandbytes checkpoints can be dequantised here. Give --model "
        "the checkpoint that it was made from, or a copy that you saved in bfloat16 or float32."
    )


def forget_quantisation(config: PreTrainedConfig) -> None:
    """Remove the quantisation settings from `config`, in place."""
    for part in (config, config.get_text_config()):
        for name in ("quantization_config", "_is_quantized"):
            vars(part).pop(name, None)


def dequantise(net: PreTrainedModel) -> PreTrainedModel:
    plain: PreTrainedModel = net.dequantize()
    # transformers leaves these behind, and peft and the trainers would take the model for a quantised one.
    for name in ("is_loaded_in_4bit", "is_loaded_in_8bit", "hf_device_map"):
        vars(plain).pop(name, None)
    forget_quantisation(plain.config)
    return plain
