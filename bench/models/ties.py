"""Ties and unties a model's output head and its token embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor, nn

from bench.models.shards import private_copyable

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def set_tied(net: PreTrainedModel, tied: bool) -> None:
    """Record in the model's configuration whether its head is tied, so that a saved copy loads correctly."""
    for config in (net.config, net.config.get_text_config()):
        config.tie_word_embeddings = tied
    net.all_tied_weights_keys = net.get_expanded_tied_weights_keys(all_submodels=True)


def untie(net: PreTrainedModel, head: Tensor) -> None:
    """Give the model's head its own weight matrix `head`, in place. The embeddings keep theirs."""
    for model, value in {private_copyable(net): head.to("meta"), net: head}.items():
        model.get_output_embeddings().weight = nn.Parameter(value.detach(), requires_grad=False)
        set_tied(model, False)
