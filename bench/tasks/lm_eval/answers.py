"""Answers lm-eval's requests with a predictor."""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from lm_eval.models.utils import normalize_gen_kwargs

from bench.common.errors import InputError
from bench.models.inference.generation import generate
from bench.models.inference.likelihood import empty_context, encode_pairs, likelihoods, rolling_windows
from bench.models.inference.predictor import Predictor
from bench.tasks.lm_eval.questions import Question
from bench.tasks.task import Advance

# Other decoding options are supported only at these values, at which they have no effect.
_NEUTRAL_DECODING = {"top_p": 1, "top_k": 0, "num_beams": 1, "repetition_penalty": 1}


def answer(predictor: Predictor, questions: Sequence[Question], advance: Advance) -> None:
    """Run the model on each question's lm-eval requests, and store the responses in their `resps`."""
    codec = predictor.codec
    by_type: dict[str, list[Any]] = {"loglikelihood": [], "loglikelihood_rolling": [], "generate_until": []}
    for question in questions:
        for request in question.requests:
            by_type[request.request_type].append(request)

    pairs = by_type["loglikelihood"]
    scored = likelihoods(predictor, encode_pairs(codec, [request.args for request in pairs]), advance)
    for request, likelihood in zip(pairs, scored, strict=True):
        request.resps = [likelihood] * (request.repeats or 1)

    texts = by_type["loglikelihood_rolling"]
    windows = [rolling_windows(predictor, *request.args) for request in texts]
    pieces = iter(likelihoods(predictor, [window for own in windows for window in own], advance))
    for request, own in zip(texts, windows, strict=True):
        request.resps = [sum(piece.logprob for piece in islice(pieces, len(own)))]

    alike: dict[str, list[Any]] = {}
    for request in by_type["generate_until"]:
        alike.setdefault(json.dumps(request.args[1], sort_keys=True), []).extend([request] * (request.repeats or 1))
    for requests in alike.values():
        _generate(predictor, requests, advance)


def _generate(predictor: Predictor, requests: list[Any], advance: Advance) -> None:
    """Generate the responses to requests that share the same generation options."""
    codec = predictor.codec
    decoding = normalize_gen_kwargs(requests[0].args[1])
    length, stop = decoding.pop("max_gen_toks"), [text for text in decoding.pop("until") if text]
    temperature = float(decoding.pop("temperature", 1.0)) * bool(decoding.pop("do_sample"))
    # Greedy decoding is the same whatever is cut from the tail of the distribution.
    idle = () if temperature else ("top_p", "top_k", "min_p")
    if unmet := {k: v for k, v in decoding.items() if k not in idle and v not in (None, _NEUTRAL_DECODING.get(k))}:
        raise InputError(
            f"The task {requests[0].task_name} asks for {unmet} in generation_kwargs. Only until, max_gen_toks, "
            "do_sample and temperature are supported: copy its YAML without the rest, and pass that file."
        )
    outputs = generate(
        predictor,
        [codec.encode(request.args[0]) or empty_context(codec) for request in requests],
        length,
        stop=stop,
        temperature=temperature,
        generator=torch.Generator().manual_seed(0),
        advance=advance,
    )
    for request, ids in zip(requests, outputs, strict=True):
        text = codec.decode(ids)
        for ending in stop:
            text = text.partition(ending)[0]
        request.resps.append(text)
