"""Splitting a checkpoint into what the customer gets and what stays secured, and joining the two again."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from pydantic import BaseModel, ConfigDict, Field
from safetensors.torch import load_file
from torch import Tensor, nn

from bench.api.deployment import Transform
from bench.api.enclave import OffloadedProduct, steps_of, undisguised
from bench.api.plugin import Defense
from bench.api.registry import Registry
from bench.common.errors import InputError, NotApplicable
from bench.common.tensor_files import save_safetensors
from bench.models.anatomy import within
from bench.models.cipher.mode import CipherTransform
from bench.models.hardware import choose_device
from bench.models.inference.predictor import LogitTransform, Predictor
from bench.models.keys import Key
from bench.models.loading.multimodal import network_class
from bench.models.loading.networks import load_codec, load_config, skeleton_of
from bench.models.loading.source import ModelSource
from bench.models.saving import save_tokenizer
from bench.ranking.known_runs import same_defense
from bench.ranking.tables import strongest_of
from bench.ranking.threat import Threat, ThreatSpec, parse_threat
from bench.records.schema import DefenseUse
from bench.records.store import Store
from bench.records.tracks import track_of
from bench.runner.callbacks import Callbacks, Observer
from bench.runner.model_setup import ModelSetup
from bench.runner.settings import profile_defaults
from bench.runner.specs import Spec, identity, label
from bench.runner.standalone import load_victim
from bench.serving.enclave_contents import as_stored, belongs_to, public_tensors_of, recoverable, secrets_of
from bench.serving.price import price_of
from bench.serving.served import ServedModel
from bench.workflows.check.secrecy import served_safely
from bench.workflows.export.draft import draft_in, reserving
from bench.workflows.export.manifest import Manifest, list_files, read_manifest
from bench.workflows.findings import known_breaks

log = logging.getLogger(__name__)

OFFLOADED = "bench.Offloaded"
"""The kind of the harness's own module. No class can have this name."""
GENERATION = "generation_config.json"
T = TypeVar("T")


class Recipe(BaseModel):
    """An object of one of the defense's own classes."""

    model_config = ConfigDict(ser_json_inf_nan="constants")  # By default an infinite option would come back as None.

    kind: str
    options: dict[str, Any]


class PublicServing(BaseModel):
    defense: str
    dtype: str
    chat_template: bool
    enclosed: list[str]
    modules: dict[str, Recipe]
    disguised: dict[str, list[list[str]]] = {}
    """The steps of each vector or head that is stored only as its release and its keys."""


class SecuredServing(BaseModel):
    transform: Recipe | None
    noise_seed: int
    noise_key: str | None = Field(default=None, repr=False)
    """In hexadecimal. Format 1 has none: its noise follows from `noise_seed` alone."""
    aliases: dict[str, str] = {}
    """A shared secret is stored once. Each of its other names is mapped to the stored one."""


def export(
    defense: Spec,
    out: str | Path,
    *,
    key_seed: int | str | None = None,
    enclave_mb: float | None = None,
    threat: ThreatSpec = (),
    results: str | Path = "results",
    data_dir: str | Path | None = None,
    plugins: Iterable[str | Path] = (),
    observers: Sequence[Observer] = (),
    **settings: Any,
) -> Manifest:
    """Write `out/public`, `out/secured` and their manifest.

    `settings` are those of `run`. What the defense measured in earlier runs is taken from the folder `results`.
    Keys and noise come from the operating system, or else from `key_seed`, the checkpoint and the defense together.
    With `enclave_mb`, an export that needs a larger enclave is refused. A warning is logged if a stored or published
    record shows the defense as broken within `threat`.
    """
    if key_seed is not None and not str(key_seed).strip():
        raise InputError("--key-seed is empty. Give it a long secret text, or leave it out for new keys.")
    if enclave_mb is not None and not enclave_mb >= 0:
        raise InputError(
            f"--enclave-mb can't be {enclave_mb}. Give the megabytes that your enclave holds, such as 128."
        )
    if key_seed is None and settings.keys() & {"seed", "seeds"}:
        log.warning("An export's keys and noise don't follow from --seed. To repeat an export, give --key-seed.")
    means = parse_threat(threat)
    folder, callbacks = Path(out).expanduser(), Callbacks(observers)
    with reserving(folder):
        store = Store(results, read_only=True)  # What a defense measures may depend on its keys.
        try:
            loaded, chosen = load_victim(
                settings, store, callbacks, defense=defense, data_dir=data_dir, plugins=plugins
            )
            if chosen is None:
                raise InputError("Name the defense to export under. `bench list` shows them all.")
            key = Key.fresh() if key_seed is None else loaded.secret.branch("export", str(key_seed), identity(chosen))
            served = served_safely(partial(loaded.serve, chosen, key))
        except NotApplicable as error:
            raise InputError(f"This defense doesn't apply to this model: {error}") from error
        finally:
            callbacks.emit("closed")
        _warn_if_broken(chosen, served, loaded.setup, results, means)
        dtype = getattr(torch, loaded.setup.checkpoint_dtype)
        megabytes = price_of(served, dtype)["secured_megabytes"] or 0.0
        if enclave_mb is not None and megabytes > enclave_mb:
            raise InputError(
                f"This export needs an enclave of {megabytes:g} MB, and --enclave-mb is {enclave_mb:g}. Secure less, "
                "or if this defense's size depends on its keys, export again with other keys."
            )
        with draft_in(folder) as draft:
            _write_serving(served, type(chosen), dtype, draft / "public", draft / "secured")
            _write_tensors(served, dtype, draft / "public", draft / "secured")
            manifest = Manifest(
                model=loaded.setup.source.name,
                model_digest=loaded.setup.source.digest,
                defense=chosen.name,
                params=chosen.params,
                secured_layers=served.secured_layers,
                secured_parameters=served.secured_parameters,
                parameters=loaded.setup.shape.parameters,
                secured_megabytes=megabytes,
                files=list_files(draft),
            )
            (draft / "manifest.json").write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
            for name in ("public", "secured", "manifest.json"):
                (draft / name).rename(folder / name)
    return manifest


def _warn_if_broken(
    defense: Defense, served: ServedModel, setup: ModelSetup, results: str | Path, threat: Threat
) -> None:
    profile = setup.settings.profile
    use = DefenseUse(
        name=defense.name,
        params=defense.params,
        version=defense.version,
        label=label(defense, profile_defaults(profile)),
        secured_layers=served.secured_layers,
        secured_fraction=served.secured_parameters / setup.shape.parameters,
        releases=served.releases,
        changes_output=served.deployment.transform is not None,
    )
    breaks = known_breaks(setup.source.digest, use, profile, results, threat)
    own = [result for result in breaks if same_defense(result.records[0], use, profile)]
    if worst := strongest_of(own or breaks):
        record = worst.finished[0]
        subject = use.label if own else f"The similar defense {record.defense.label} (v{record.defense.version})"
        copied = track_of(record).copied + f" for a customer who has {record.base}" * bool(record.base)
        message = "%s is broken on this model: %s recovers %.0f%% of %s, in the record %s. Don't rely on this export."
        log.warning(message, subject, worst.attack, 100 * (worst.figure or 0), copied, record.id)


def load_export(folder: str | Path, *, plugins: Iterable[str | Path] = (), device: str | None = None) -> Predictor:
    """The served model, once every file has matched the manifest. `plugins` are the files that `export` was given."""
    from transformers import GenerationConfig

    folder, device = Path(folder).expanduser(), choose_device(device)
    manifest = read_manifest(folder)
    public, secured = folder / "public", folder / "secured"
    serving = PublicServing.model_validate_json((public / "serving.json").read_bytes())
    secrets = SecuredServing.model_validate_json((secured / "serving.json").read_bytes())

    def own(recipe: Recipe, base: type[T]) -> type[T]:
        if recipe.kind == OFFLOADED:
            return cast("type[T]", OffloadedProduct)
        plugins_of_kind = Registry(plugins).defenses
        if serving.defense not in plugins_of_kind.names:
            raise InputError(
                f"{folder} needs the defense {serving.defense!r}. Install it, or name its file in plugins."
            )
        return _own_class(plugins_of_kind.get(serving.defense), recipe.kind, base)

    tensors = {**load_file(public / "modules.safetensors"), **load_file(secured / "modules.safetensors")}
    tensors |= {name: tensors[stored] for name, stored in secrets.aliases.items()}

    def tensors_of(owner: str) -> dict[str, Tensor]:
        return {key.removeprefix(f"{owner}:"): value for key, value in tensors.items() if key.startswith(f"{owner}:")}

    weights = _joined_weights(public, secured)
    released = load_file(public / "released.safetensors") if serving.disguised else {}
    weights |= {name: undisguised(released[name], steps, tensors_of(name)) for name, steps in serving.disguised.items()}
    source = ModelSource(manifest.model, public, None)
    config = load_config(source)
    # The secured originals of a replaced module are not stored. Zeros stand in until it is replaced below.
    for name, blank in skeleton_of(config).state_dict().items() if serving.modules else ():
        if name not in weights and any(within(name, module) for module in serving.modules):
            weights[name] = torch.zeros(blank.shape, dtype=getattr(torch, serving.dtype))
    net, report = network_class(config).from_pretrained(
        None, config=config, state_dict=weights, dtype=getattr(torch, serving.dtype), output_loading_info=True
    )
    if report["missing_keys"]:
        raise InputError(f"{folder} lacks {min(report['missing_keys'])}. Export it again with this transformers.")
    if (public / GENERATION).exists():
        net.generation_config = GenerationConfig.from_pretrained(public)
    for name, recipe in serving.modules.items():
        held = tensors_of(name)
        if recipe.kind == OFFLOADED and f"{name}.bias" in serving.disguised:
            held["bias"] = weights[f"{name}.bias"]
        net.set_submodule(name, own(recipe, nn.Module)(**recipe.options, **held))
    noise = secrets.transform
    transform: LogitTransform | None = own(noise, Transform)(**noise.options) if noise else None  # type: ignore[type-abstract]
    codec = load_codec(source, serving.chat_template)
    noise_key = None if secrets.noise_key is None else Key(bytes.fromhex(secrets.noise_key))
    if manifest.format < 3 and (transform or serving.modules):
        log.warning(
            "%s is from an earlier release, whose keys and noise can be predicted. "
            "If its defense draws any, export it again.",
            folder,
        )
    elif transform and noise_key:
        transform = CipherTransform(transform, noise_key)
    return Predictor(net.to(device).eval().requires_grad_(False), codec, transform, secrets.noise_seed, noise_key)


def _joined_weights(public: Path, secured: Path) -> dict[str, Tensor]:
    weights, masks = load_file(public / "weights.safetensors"), load_file(public / "masks.safetensors")
    for name, values in load_file(secured / "weights.safetensors").items():
        weights[name] = weights[name].masked_scatter(masks[name], values) if name in masks else values
    return weights


def _write_serving(
    served: ServedModel, defense: type[Defense], checkpoint_dtype: torch.dtype, public: Path, secured: Path
) -> None:
    deployment, codec = served.deployment, served.predictor.codec

    def recipe(kind: type, base: type, options: Mapping[str, Any]) -> Recipe:
        if kind is OffloadedProduct:
            return Recipe(kind=OFFLOADED, options=dict(options))
        if _own_class(defense, kind.__name__, base) is not kind:
            raise InputError(f"{defense.name} has two classes named {kind.__name__}. Rename one.")
        return Recipe(kind=kind.__name__, options=dict(options))

    serving = PublicServing(
        defense=defense.name,
        dtype=str(served.plain.dtype).removeprefix("torch."),
        chat_template=codec.chat,
        enclosed=sorted(deployment.enclosed),
        modules={name: recipe(new.module, nn.Module, new.options) for name, new in deployment.replaced.items()},
        disguised={name: steps_of(served.offloaded[name]) for name in recoverable(served)},
    )
    noise, noise_key = deployment.transform, served.predictor.noise_key
    secrets = SecuredServing(
        transform=recipe(type(noise), Transform, noise.model_dump(mode="json")) if noise else None,
        noise_seed=served.predictor.stream,
        noise_key=noise_key.secret.hex() if noise_key else None,
        aliases=_aliases(secrets_of(served, checkpoint_dtype)),
    )
    public.mkdir()
    secured.mkdir(mode=0o700)
    (public / "serving.json").write_text(serving.model_dump_json(indent=2) + "\n", encoding="utf-8")
    (secured / "serving.json").write_text(secrets.model_dump_json(indent=2) + "\n", encoding="utf-8")
    served.plain.config.save_pretrained(public)
    # Its save_pretrained() refuses what many checkpoints hold, such as a temperature without do_sample.
    served.plain.generation_config.to_json_file(public / GENERATION)
    save_tokenizer(codec, public)


def _write_tensors(served: ServedModel, checkpoint_dtype: torch.dtype, public: Path, secured: Path) -> None:
    deployment, anatomy = served.deployment, served.anatomy
    wholly_secured = {name for name, mask in served.secured.items() if mask is None}
    readable, hidden, masks = dict[str, Tensor](), dict[str, Tensor](), dict[str, Tensor]()
    for name, tensor in served.plain.state_dict().items():
        if name not in anatomy.shapes:  # A buffer can be learnt too.
            (hidden if belongs_to(name, served, wholly_secured.__contains__) else readable)[name] = tensor
        elif anatomy.canonical[name] == name:  # Loading ties the other names again.
            weight = as_stored(tensor, checkpoint_dtype)
            if name not in served.secured:
                readable[name] = weight
            elif (mask := served.secured[name]) is None:
                hidden[name] = weight
            else:
                masks[name], weight = mask.cpu(), weight.cpu()
                readable[name], hidden[name] = weight.masked_fill(masks[name], 0), weight[masks[name]]
    recovered, secrets = set(recoverable(served)), secrets_of(served, checkpoint_dtype)
    hidden = {name: value for name, value in hidden.items() if not (served.is_replaced(name) or name in recovered)}
    aliases = _aliases(secrets)
    # Not model.safetensors: transformers would load that, and draw the missing weights at random.
    _save(public / "weights.safetensors", readable)
    _save(public / "masks.safetensors", masks)
    _save(public / "released.safetensors", deployment.released)
    _save(public / "modules.safetensors", public_tensors_of(served, checkpoint_dtype))
    _save(secured / "weights.safetensors", hidden)
    _save(secured / "modules.safetensors", {name: value for name, value in secrets.items() if name not in aliases})
    for file in secured.iterdir():
        file.chmod(0o600)


def _aliases(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Each later name of a tensor, mapped to its first."""
    firsts: dict[int, str] = {}
    return {name: first for name, value in tensors.items() if (first := firsts.setdefault(id(value), name)) != name}


def _save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # safetensors refuses tensors that share memory or are strided.
    save_safetensors({name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}, path)


def _own_class(defense: type[Defense], name: str, base: type[T]) -> type[T]:
    """A name from a file is never imported, only looked up among those that the defense's own source binds."""
    for owner in defense.__mro__:
        found = vars(sys.modules[owner.__module__]).get(name) if issubclass(owner, Defense) else None
        if isinstance(found, type) and issubclass(found, base):
            return found
    raise InputError(
        f"The file of the defense {defense.name!r} has no {base.__name__} named {name!r}. An export can use only "
        "classes that are defined or imported at the top level of that file."
    )
