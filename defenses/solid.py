from collections.abc import Collection
from statistics import fmean

from pydantic import Field, PositiveInt

from bench import Context, Defense, Deployment, Init, Outline, Part, Sketch, Victim


class Solid(Defense):
    """Secure the fewest bottom layers that are about as hard to distil as the whole model.

    Huang et al., "A Middle Path for On-Premises LLM Deployment", 3.2 and 4.1. The distillation difficulty DD(I) is
    the model's loss with the weights I drawn at random. SOLID takes the shortest prefix of layers I for which
    DD(I) >= (1 - epsilon) DD(all). As in the authors' code, "all" includes the embeddings and the head.
    """

    name = "solid"

    epsilon: float = Field(default=0.05, ge=0, le=1)
    """How far below DD(all) the secured layers' DD may be."""
    samples: PositiveInt = 1500
    """How many samples of the query mix DD is measured on."""
    seeds: list[int] = Field(default=[20, 42, 1234], min_length=1)
    """The random draws that DD is averaged over."""
    init: Init = "xavier"
    """How matrices are drawn: `xavier` as in the paper, or `model` (its own initialiser) as in the authors' code."""

    def difficulty(self, context: Context, weights: Collection[str]) -> float:
        samples = context.samples(self.samples)
        return fmean(context.loss(samples, redrawn=weights, seed=seed, init=self.init) for seed in self.seeds)

    def protect(self, victim: Victim, context: Context) -> Deployment:
        hardest = self.difficulty(context, victim.weights)
        searched = []
        for count in range(1, victim.anatomy.num_layers + 1):
            prefix = victim.anatomy.layer_weights(range(count))
            searched.append(self.difficulty(context, prefix))
            if searched[-1] >= (1 - self.epsilon) * hardest:
                break
        return Deployment(secured=prefix, notes={"dd_all": hardest, "dd_prefixes": searched})

    def outline(self, sketch: Sketch) -> Outline:
        count = 1 if sketch.parameters < 1e9 else 2  # As the paper finds from 1.3B to 70B.
        tokens = (1 + count) * len(self.seeds) * self.samples * sketch.query_length
        return Outline(Part(0, count - 1), tokens, redraws=sketch.whole)
