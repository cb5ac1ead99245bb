"""Near copies of a text, in which T5 rewrites some masked spans."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import Target

SPAN = 2
"""The length of a masked span, in words."""
BATCH = 32
MOST_SPANS = 100
"""T5 has this many sentinels."""
_SENTINEL = re.compile(r"<extra_id_(\d+)>")


def masked(text: str, share: float, generator: torch.Generator) -> tuple[str, list[str]]:
    """Replace some separate spans of the text with T5's sentinels, and return the new text and the spans."""
    words = text.split()
    slots = max(len(words) // (SPAN + 1), 1)
    count = min(max(round(share * len(words) / SPAN), 1), slots, MOST_SPANS)
    shift = int(torch.randint(SPAN + 1, (), generator=generator)) if len(words) > SPAN else 0
    starts = sorted((SPAN + 1) * slot + shift for slot in torch.randperm(slots, generator=generator)[:count].tolist())
    spans = [" ".join(words[start : start + SPAN]) for start in starts]
    for number, start in reversed(list(enumerate(starts))):
        words[start : start + SPAN] = [f"<extra_id_{number}>"]
    return " ".join(words), spans


def filled(text: str, spans: list[str], reply: str) -> str:
    """Put T5's reply into the masked text. A span for which it offers nothing keeps its words."""
    _, *pieces = _SENTINEL.split(re.sub(r"<pad>|</s>|<unk>", "", reply))
    fills = {int(number): fill.strip() for number, fill in reversed(list(zip(pieces[::2], pieces[1::2], strict=True)))}
    return _SENTINEL.sub(lambda found: fills.get(int(found[1])) or dict(enumerate(spans)).get(int(found[1]), ""), text)


def paraphrases(target: Target, texts: Sequence[str], folder: Path, share: float) -> list[str]:
    """Return one paraphrase of each text. T5's passes are charged to the attack."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, t5 = (
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
        AutoModelForSeq2SeqLM.from_pretrained(folder, dtype="float32", trust_remote_code=False),
    )
    holes, made = [masked(text, share, target.generator) for text in texts], []
    for start in range(0, len(holes), BATCH):
        some = holes[start : start + BATCH]
        inputs = tokenizer([text for text, _ in some], return_tensors="pt", padding=True)
        room = 5 * max(len(spans) for _, spans in some) + 2
        # Each token passes through about half of T5, at two FLOPs a parameter.
        target.meter.charge(t5.num_parameters() * (int(inputs["attention_mask"].sum()) + room * len(some)))
        replies = tokenizer.batch_decode(t5.generate(**inputs, do_sample=True, max_new_tokens=room))
        made += [filled(*hole, reply) for hole, reply in zip(some, replies, strict=True)]
    return made
