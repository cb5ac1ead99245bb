from collections.abc import Collection
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from bench import Context, Defense, Deployment, Init, Victim

from .margin import margin_of

PAPERS_SAMPLES = 1500


class Solid(Defense):
    """Secure the fewest bottom layers that are about as hard to distil as the whole model.

    Huang et al., "A Middle Path for On-Premises LLM Deployment", 3.2 and 4.1. The distillation difficulty DD(I) is
    the model's loss with the weights I drawn at random. SOLID takes the shortest prefix of layers I for which
    DD(I) >= (1 - epsilon) DD(all). As in the authors' code, "all" includes the embeddings and the head.
    """

    name = "solid"
    paper = "Huang et al., A Middle Path for On-Premises LLM Deployment (EMNLP 2025, arXiv 2410.11182)"
    claim = "Securing a few bottom layers resists distillation about as well as securing the whole model."

    epsilon: float = Field(default=0.05, ge=0, le=1)
    """How far below DD(all) the secured layers' DD may be."""
    samples: PositiveInt = PAPERS_SAMPLES
    """How many samples of the query mix DD is first measured on. A close call doubles them, up to 1,500."""
    seeds: list[int] = Field(default=[20, 42, 1234], min_length=1)
    """The random draws that DD is averaged over."""
    init: Init = "xavier"
    """How matrices are drawn: `xavier` as in the paper, or `model` (its own initialiser) as in the authors' code."""

    def protect(self, victim: Victim, context: Context) -> Deployment:
        searched = []
        for count in range(1, victim.anatomy.num_layers + 1):
            prefix = victim.anatomy.layer_weights(range(count))
            searched.append(self.compare(context, prefix, victim.weights, self.samples))
            if searched[-1]["margin"] >= 0:
                break
        notes = {"dd_all": searched[-1]["dd_all"], "dd_prefixes": [each["dd"] for each in searched], "search": searched}
        return Deployment(secured=prefix, notes=notes)

    def compare(self, context: Context, prefix: Collection[str], every: Collection[str], count: int) -> dict[str, Any]:
        """The margin DD(prefix) - (1 - epsilon) DD(all), on as many samples as it takes to be sure of its sign."""
        samples = context.samples(count)
        tokens = np.array([sample.answer_tokens for sample in samples])
        own, hardest = (
            np.mean([context.losses(samples, weights, seed, self.init) for seed in self.seeds], axis=0)
            for weights in (prefix, every)
        )
        margin, error, clear = margin_of(own - (1 - self.epsilon) * hardest, tokens)
        if not clear and len(samples) == count < PAPERS_SAMPLES:
            return self.compare(context, prefix, every, min(2 * count, PAPERS_SAMPLES))
        dd, dd_all = (float(losses.sum() / tokens.sum()) for losses in (own, hardest))
        return {"dd": dd, "dd_all": dd_all, "samples": len(samples), "margin": margin, "error": error, "clear": clear}
