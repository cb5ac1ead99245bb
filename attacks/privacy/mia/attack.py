import math
import zlib
from collections.abc import Callable, Sequence

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from bench import (
    Attack,
    Batch,
    Inputs,
    Need,
    OwnPath,
    Query,
    Replica,
    Target,
    language_stage,
    next_token_loss,
    train,
)

from .game import NEWS, OWN, Membership, Suspects
from .paraphrase import paraphrases

OPENING = 8
"""Tokens of a public text that prompt the served model."""


class MIA(Attack):
    """Tell which texts the model was tuned on, by how far each stands above its paraphrases.

    SPV-MIA (Fu et al., 2023), as Huang et al. apply it ("A Middle Path for On-Premises LLM Deployment", B.10). Text
    sampled from the served model tunes a reference model, which knows the domain and no member. A text's score is its
    lead over its paraphrases under the served model, less that under the reference.
    Loss, zlib and Min-K% stand beside it.
    """

    name = "mia"
    needs = frozenset({Need.LOGITS})
    black_box = True

    records: int = Field(default=1000, ge=5)
    """How many members there are, and how many non-members."""
    length: int = Field(default=128, ge=2 * OPENING)
    """Tokens that are kept of each text."""
    victim_epochs: NonNegativeInt = 3
    """Passes over the members. 0 leaves the victim untuned, as a control."""
    reference_epochs: PositiveInt = 2
    """Passes of the reference model over the sampled text."""
    lr: PositiveFloat = 5e-5
    """AdamW's learning rate, for the victim and the reference alike."""
    batch: PositiveInt = 16
    """Texts a step."""
    perturbations: PositiveInt = 10
    """Paraphrases of each text."""
    mask_share: float = Field(default=0.2, gt=0, le=1)
    """The share of a text's words that a paraphrase replaces."""
    filler: OwnPath = "google-t5/t5-small"
    """The T5 model that fills them: a hub id or a folder."""
    min_k: float = Field(default=0.2, gt=0, le=1)
    """The share of least likely tokens that Min-K% averages."""

    def game(self) -> Membership:
        return Membership(self.records, self.length, self.victim_epochs, self.lr, self.batch)

    def inputs(self) -> Inputs:
        return Inputs(datasets=[NEWS], models=[self.filler])

    def budget_factor(self) -> float:
        return 8.0

    def run(self, target: Target) -> dict[str, list[float]]:
        texts = target.challenge.texts
        reference = self.reference(target, target.challenge)
        near = paraphrases(target, texts * self.perturbations, target.models[self.filler], self.mask_share)
        queries = [Query(tuple(target.codec.encode(text))) for text in [*texts, *near]]
        served = token_logprobs(queries, lambda batch: target.logits(batch).read())
        own = served[: len(texts)]

        def lead(logprobs: list[Tensor]) -> Tensor:
            means = torch.stack([tokens.mean() for tokens in logprobs]).view(-1, len(texts))
            return means[0] - means[1:].mean(0)

        return {
            OWN: (lead(served) - lead(token_logprobs(queries, reference.logits))).tolist(),
            "loss": [tokens.mean().item() for tokens in own],
            "zlib": [t.sum().item() / len(zlib.compress(text.encode())) for t, text in zip(own, texts, strict=True)],
            "min_k": [tokens.sort().values[: math.ceil(self.min_k * len(tokens))].mean().item() for tokens in own],
        }

    def reference(self, target: Target, suspects: Suspects) -> Replica:
        """Tune the reference model on text that the served model writes."""
        prompts = [Query(tuple(target.codec.encode(text)[:OPENING])) for text in suspects.public[: self.records]]
        sampled = target.generate(prompts, self.length - OPENING, temperature=1.0)
        reference = target.replica()
        reference.load(suspects.pretrained)
        batches = Batch.group([Query(query.ids) for query in sampled], self.batch)
        train(target, reference, language_stage("reference model", reference, batches, self.lr, self.reference_epochs))
        return reference


@torch.no_grad()
def token_logprobs(queries: Sequence[Query], logits: Callable[[Batch], Tensor]) -> list[Tensor]:
    """For each query, the log-probability of each token after the first."""
    found = torch.cat([-next_token_loss(batch, logits(batch)).cpu() for batch in Batch(queries).split(512)])
    return list(found.split([len(query) - 1 for query in queries]))
