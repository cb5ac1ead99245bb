from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from bench import (
    Answer,
    Attack,
    Batch,
    InputError,
    Need,
    Query,
    Replica,
    Schedule,
    Stage,
    Target,
    adamw,
    kl_divergence,
    train,
    upload,
)

from ..crops import flops_per_token, longest
from ..from_base import fill_from_base, filled_from_base
from ..status import inexact, still_random
from .rate_search import entry_size, search_rate

STEPS, FEWEST_STEP_TOKENS, MOST_STEP_TOKENS = 200, 16, 4096
RATE, RATE_BY_SIZE = 0.01, 0.005
"""Learning rates, relative to a random matrix's elements and to the trained weights'. The larger is used."""
TRIAL_SHARE, FEWEST_TRIAL_STEPS = 0.04, 20
"""A shorter learning-rate trial is mostly warm-up, and favours a rate at which a whole run learns little."""
PROMPT_SHARE = 0.2
"""The share of the loss that is spread over all tokens. The rest is on the answers, where a tuning shows."""


class BaseDistill(Attack):
    """Start as `base-fill`, and learn the rest of the tuning from the served model's answers, by LoRA.

    It needs only the logits, so against `fully-secured` it shows what the answers alone give away.
    """

    name = "base-distill"
    version = 2
    needs = frozenset({Need.BASE, Need.LOGITS})

    rank: PositiveInt | None = 16
    """The rank of each secured matrix's LoRA update, or null to train in full. Norms and biases train in full."""
    lr: PositiveFloat | None = None
    """AdamW's learning rate. By default it follows from the weights' size, or is searched for."""
    epochs: PositiveInt = 4
    """The most passes over the answers."""

    def run(self, target: Target) -> Replica:
        return self.distil(target, filled_from_base(target), target.secured)

    def refine(self, target: Target, replica: Replica) -> Replica:
        fill_from_base(target, replica, still_random(target, replica))
        return self.distil(target, replica, inexact(target, replica))

    def distil(self, target: Target, replica: Replica, doubtful: Sequence[str]) -> Replica:
        """Train the layers' weights that are in `doubtful`, or all the layers if `doubtful` names none of theirs."""
        if not doubtful:
            return replica
        anatomy, meter = target.anatomy, target.meter
        inside = anatomy.layer_weights(range(anatomy.num_layers))
        weights = [name for name in doubtful if name in inside] or inside
        weights += [name for name in doubtful if name not in inside and len(anatomy.shapes[name]) == 1]
        price = 3 * flops_per_token(target, anatomy.whole, longest(target, 128))
        queries = select_queries(target, min(meter.tokens_left, meter.flops_left / price))
        tokens = min(self.epochs * sum(map(len, queries)), meter.flops_left / price)
        batches = list(Batch(queries).split(int(min(max(tokens / STEPS, FEWEST_STEP_TOKENS), MOST_STEP_TOKENS))))

        # A step's weights are set before it is split into passes, whose size depends on the device.
        by_query = {
            query: own
            for batch in batches
            for query, own in zip(batch.queries, token_weights(batch).split([*map(len, batch.queries)]), strict=True)
        }

        def loss(batch: Batch, answer: Answer) -> Tensor:
            weight = upload(torch.cat([by_query[query] for query in batch.queries]), replica.device)
            return replica.losses(
                batch, lambda rows, logits: weight[rows] * kl_divergence(answer.read(rows.start, rows.stop), logits)
            )

        def stage(batches: Sequence[Batch], rate: float) -> Stage[Answer]:
            return Stage(
                name=self.name,
                batches=batches,
                ask=target.logits,
                loss=loss,
                weights=weights,
                optimizer=adamw(rate),
                schedule=Schedule("trapezoid", warmup=10),
                epochs=self.epochs,
                clip=1.0,
                rank=self.rank,
            )

        rate = self.lr or max(RATE / anatomy.hidden_size**0.5, RATE_BY_SIZE * entry_size(replica, weights))
        tried = int(TRIAL_SHARE * len(batches) * tokens / sum(map(len, queries)))
        if self.lr is None and FEWEST_TRIAL_STEPS <= tried < len(batches):
            # The best rate falls slowly as a run gets longer than the rate search's trials.
            rate = search_rate(target, replica, partial(stage, batches[:tried]), rate) * TRIAL_SHARE**0.25
            batches = batches[tried:]
        train(target, replica, stage(batches, rate))
        return replica


def token_weights(batch: Batch) -> Tensor:
    """Return each token's weight in the loss, which is larger where an answer token comes next.

    In a query with no answer, the last token gets the larger weight.
    """
    answers = torch.zeros(batch.tokens)
    answers[batch.before_answer] = 1
    ends = accumulate(map(len, batch.queries))
    answers[[end - 1 for query, end in zip(batch.queries, ends, strict=True) if not query.answer_tokens]] = 1
    return PROMPT_SHARE + (1 - PROMPT_SHARE) * answers / answers.mean()


def select_queries(target: Target, tokens: float) -> list[Query]:
    """Choose queries that hold about `tokens` tokens, preferring those with the most answer for their length."""
    by_share = sorted(target.queries, key=lambda query: -min(query.answer_tokens / len(query), 0.5))
    count = sum(total <= tokens for total in accumulate(map(len, by_share)))
    order = torch.randperm(count + 1, generator=target.generator).tolist()
    chosen = [by_share[place] for place in order if place < len(by_share)]
    if target.codec.tokenizer.chat_template and not target.codec.chat:
        with suppress(InputError):  # A chat model was tuned on chats, though this run's own queries are plain.
            return [as_chat(target, query) if place % 2 else query for place, query in enumerate(chosen)]
    return chosen


def as_chat(target: Target, query: Query) -> Query:
    """Rewrite a prompt and its answer with the model's chat template, if the result fits the context."""
    if not query.answer:
        return query
    codec = target.codec
    prompt, answer = (codec.decode(ids).strip() for ids in (query.ids[: query.answer], query.ids[query.answer :]))
    opening, answer = codec.render_answer([{"role": "user", "content": prompt}], answer)
    start, ids = len(codec.encode(opening)), codec.encode(opening + answer + codec.turn_end)
    return Query(tuple(ids), start) if start < len(ids) <= longest(target, len(ids)) else query
