"""A customer's fine-tuning. It is a cell, with this in the attack's place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from bench.api.parameters import OwnPath
from bench.api.plugin import Attack, Inputs
from bench.common.errors import InputError
from bench.data.domains import PREFERENCES, Domain
from bench.records.schema import CUSTOMIZE


class Customization(Attack):
    """Fine-tune what the defense leaves open, through the served model.

    Huang et al., "A Middle Path for On-Premises LLM Deployment", B.6, with the settings of its Table 11.
    """

    name = CUSTOMIZE

    domain: Domain | None = None
    """Whose training set and benchmarks are used. `alignment` trains with SimPO."""
    data: OwnPath | None = None
    """Your own file, in place of the domain's training set."""
    method: Literal["auto", "full", "lora", "qlora"] = "auto"
    """`auto` tunes a model of under 5B parameters in full, one of under 30B with LoRA, and a larger one with QLoRA."""
    lr: PositiveFloat | None = None
    """By default 2e-5, or 1.5e-4 for QLoRA. For SimPO, 5e-7 and 1e-6."""
    epochs: PositiveInt | None = None
    """By default 3, or 1 for QLoRA."""
    batch: PositiveInt = 128
    """Samples a step."""
    samples: PositiveInt | None = None
    """How many to train on. By default all."""
    rank: PositiveInt | None = None
    """By default 32, or 96 for QLoRA."""
    alpha: PositiveFloat | None = None
    """By default 64, or 16 for QLoRA."""
    dropout: float = Field(default=0.05, ge=0, lt=1)
    """The adapters'."""

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not (self.domain or self.data):
            raise ValueError("there is nothing to train on. Name a --domain, or your own --data")
        return self

    @property
    def aligns(self) -> bool:
        return self.domain == "alignment"

    def mixes(self) -> Mapping[str, float]:
        return {} if self.aligns else {self.data or f"customize-{self.domain}": 1.0}

    def inputs(self) -> Inputs:
        if self.aligns and self.data:
            return Inputs(files=[self.data])
        return Inputs(datasets=[(PREFERENCES, "train")] if self.aligns else [])

    def settled(self, parameters: int) -> Customization:
        """With the paper's choices for a model of this size filled in."""
        by_size = "full" if parameters < 5e9 else "lora" if parameters < 3e10 else "qlora"
        method = by_size if self.method == "auto" else self.method
        if method == "qlora":
            usual = {"lr": 1e-6 if self.aligns else 1.5e-4, "epochs": 1, "rank": 96, "alpha": 16.0}
        else:
            usual = {"lr": 5e-7 if self.aligns else 2e-5, "epochs": 3, "rank": 32, "alpha": 64.0}
        return self.model_copy(update={"method": method, **{k: getattr(self, k) or v for k, v in usual.items()}})

    def run(self, target: Any) -> Any:
        raise InputError("A customisation is no attack. Run it with `bench customize`.")
