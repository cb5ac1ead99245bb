"""Writing an export: splitting a served model into what the customer gets and what stays secured."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench.api.deployment import Transform
from bench.api.plugin import Defense
from bench.common.errors import InputError
from bench.common.tensor_files import save_safetensors
from bench.models.saving import save_tokenizer
from bench.serving.enclave import OffloadedProduct, steps_of
from bench.serving.enclave_contents import as_stored, belongs_to, public_tensors_of, recoverable, secrets_of
from bench.serving.export.description import (
    GENERATION,
    OFFLOADED,
    ObjectSpec,
    PublicServing,
    SecuredServing,
    defense_class,
)
from bench.serving.served import ServedModel


def write_halves(served: ServedModel, defense: type[Defense], checkpoint_dtype: torch.dtype, folder: Path) -> None:
    """Write `folder/public` and `folder/secured`. Only its owner can read the second."""
    _write_serving(served, defense, checkpoint_dtype, folder / "public", folder / "secured")
    _write_tensors(served, checkpoint_dtype, folder / "public", folder / "secured")


def _write_serving(
    served: ServedModel, defense: type[Defense], checkpoint_dtype: torch.dtype, public: Path, secured: Path
) -> None:
    deployment, codec = served.deployment, served.predictor.codec

    def spec_of(kind: type, base: type, options: Mapping[str, Any]) -> ObjectSpec:
        if kind is OffloadedProduct:
            return ObjectSpec(kind=OFFLOADED, options=dict(options))
        if defense_class(defense, kind.__name__, base) is not kind:
            raise InputError(f"{defense.name} has two classes named {kind.__name__}. Rename one.")
        return ObjectSpec(kind=kind.__name__, options=dict(options))

    serving = PublicServing(
        defense=defense.name,
        dtype=str(served.plain.dtype).removeprefix("torch."),
        chat_template=codec.chat,
        enclosed=sorted(deployment.enclosed),
        modules={name: spec_of(new.module, nn.Module, new.options) for name, new in deployment.replaced.items()},
        disguised={name: steps_of(served.offloaded[name]) for name in recoverable(served)},
    )
    noise, noise_key = deployment.transform, served.predictor.noise_key
    secrets = SecuredServing(
        transform=spec_of(type(noise), Transform, noise.model_dump(mode="json")) if noise else None,
        noise_seed=served.predictor.stream,
        noise_key=noise_key.secret.hex() if noise_key else None,
        aliases=_aliases(secrets_of(served, checkpoint_dtype)),
    )
    public.mkdir()
    secured.mkdir(mode=0o700)
    (public / "serving.json").write_text(serving.model_dump_json(indent=2) + "\n", encoding="utf-8")
    (secured / "serving.json").write_text(secrets.model_dump_json(indent=2) + "\n", encoding="utf-8")
    served.plain.config.save_pretrained(public)
    # The generation config's save_pretrained() refuses common settings, such as a temperature without do_sample.
    served.plain.generation_config.to_json_file(public / GENERATION)
    save_tokenizer(codec, public)


def _write_tensors(served: ServedModel, checkpoint_dtype: torch.dtype, public: Path, secured: Path) -> None:
    deployment, anatomy = served.deployment, served.anatomy
    wholly_secured = {name for name, mask in served.secured.items() if mask is None}
    readable, withheld, masks = dict[str, Tensor](), dict[str, Tensor](), dict[str, Tensor]()
    for name, tensor in served.plain.state_dict().items():
        if name not in anatomy.shapes:  # A buffer can be learnt too.
            (withheld if belongs_to(name, served, wholly_secured.__contains__) else readable)[name] = tensor
        elif anatomy.canonical[name] == name:  # Loading ties the other names again.
            weight = as_stored(tensor, checkpoint_dtype)
            if name not in served.secured:
                readable[name] = weight
            elif (mask := served.secured[name]) is None:
                withheld[name] = weight
            else:
                masks[name], weight = mask.cpu(), weight.cpu()
                readable[name], withheld[name] = weight.masked_fill(masks[name], 0), weight[masks[name]]
    recovered, secrets = set(recoverable(served)), secrets_of(served, checkpoint_dtype)
    withheld = {name: value for name, value in withheld.items() if not (served.is_replaced(name) or name in recovered)}
    aliases = _aliases(secrets)
    # No file is named model.safetensors, since transformers would load it and draw the missing weights at random.
    _save(public / "weights.safetensors", readable)
    _save(public / "masks.safetensors", masks)
    _save(public / "released.safetensors", deployment.released)
    _save(public / "modules.safetensors", public_tensors_of(served, checkpoint_dtype))
    _save(secured / "weights.safetensors", withheld)
    _save(secured / "modules.safetensors", {name: value for name, value in secrets.items() if name not in aliases})
    for file in secured.iterdir():
        file.chmod(0o600)


def _aliases(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Map each further name of a shared tensor to its first name."""
    firsts: dict[int, str] = {}
    return {name: first for name, value in tensors.items() if (first := firsts.setdefault(id(value), name)) != name}


def _save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # safetensors refuses tensors that share memory or are strided.
    save_safetensors({name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}, path)
