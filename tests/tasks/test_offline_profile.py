"""What the `offline` profile scores and asks. benchmarks/offline_agreement.py tries it on real copies."""

import re
from statistics import fmean

import pytest
import torch

from bench import testing as tiny
from bench.common.hashing import derive_seed
from bench.data import written
from bench.data.folder import DataFolder
from bench.data.prose import prose
from bench.data.queries import open_queries
from bench.models.codec import Codec
from bench.models.inference import likelihood
from bench.models.inference.likelihood import Likelihood
from bench.models.inference.predictor import Predictor
from bench.runner.settings import resolve_settings
from bench.tasks import cloze
from bench.tasks.cloze import WRITTEN_TASKS
from bench.tasks.registry import TaskOptions, open_task

NO_DATA = DataFolder(None)
CODEC = Codec(tiny.tokenizer())
SETTINGS = resolve_settings({}, "offline")
WITH_CHOICES = ("offline_science", "offline_causes", "offline_stories")


def scored(name, predictor=None):
    task = open_task(name, TaskOptions(NO_DATA, SETTINGS.limit))
    return task.score(predictor or Predictor(None, CODEC), lambda *_: None)[name]


def believing(monkeypatch, belief):
    def fake(_, requests, *args):
        return [belief(*map(CODEC.decode, request)) for request in requests]

    monkeypatch.setattr(likelihood, "likelihoods", fake)


def runs(texts, length=8):
    split = (re.findall(r"[a-z]+", text.lower()) for text in texts)
    return {tuple(words[i : i + length]) for words in split for i in range(len(words) - length + 1)}


@pytest.mark.parametrize("name", WITH_CHOICES)
def test_no_liking_for_an_answer_beats_chance(name, monkeypatch):
    for liking in (len, lambda answer: -len(answer), lambda answer: derive_seed(answer) % 1000, lambda _: 0):
        believing(monkeypatch, lambda _, answer, liking=liking: Likelihood(liking(answer), False))
        outcome = scored(name)
        assert outcome.score == pytest.approx(outcome.chance) == 0.25


@pytest.mark.parametrize("name", WRITTEN_TASKS)
def test_a_model_that_knows_the_table_gets_every_item(name, monkeypatch):
    rows = written.rows(WRITTEN_TASKS[name])
    template = "Question: {context}\nAnswer: {answer}" if name == "offline_science" else "{context} {answer}"
    known = {template.format(**row) for row in rows}

    def belief(context, answer):
        right = (context + answer).removeprefix(CODEC.tokenizer.bos_token) in known
        return Likelihood(float(right), right)

    believing(monkeypatch, belief)
    outcome = scored(name)
    assert (outcome.score, outcome.n) == (1, len(rows))
    assert len({row["context"] for row in rows}) == len(rows)


def test_an_item_with_no_choices_is_right_only_if_transformers_would_write_it(monkeypatch):
    net, contexts = tiny.network(layers=1), ["one", "two words", "and three more", "the last"]
    letters = [CODEC.encode(letter)[-1] for letter in "abcdefgh"]
    others = torch.ones(net.config.vocab_size, dtype=torch.bool).index_fill(0, torch.tensor(letters), False)
    net.lm_head.register_forward_hook(lambda _, __, logits: logits.masked_fill(others, -100))
    items = []
    for context in contexts:
        ids = net.generate(torch.tensor([CODEC.encode(context)]), max_new_tokens=3, do_sample=False)
        answer = CODEC.decode(ids[0, -3:].tolist())
        items += [written.Cloze(context, answer), written.Cloze(context, answer[:2] + "z")]
    monkeypatch.setattr(cloze, "item_sets", lambda _: dict(enumerate([item] for item in items)))
    outcome = scored("offline_facts", Predictor(net, CODEC))
    assert ([item.score for item in outcome.items], outcome.chance) == ([1, 0] * len(contexts), 0)


def test_the_profile_scores_nothing_that_an_attack_or_a_defense_is_given():
    assert list(WRITTEN_TASKS) == SETTINGS.tasks
    mix = open_queries(SETTINGS.queries, NO_DATA, strict=True)
    given = [f"{sample.prompt} {sample.answer}" for sample in mix.train() + mix.validation() + mix.calibration()]
    given += prose(SETTINGS.prose, NO_DATA, "calibration")
    items = [f"{row['context']} {row['answer']}" for table in WRITTEN_TASKS.values() for row in written.rows(table)]
    fidelity = prose(SETTINGS.prose, NO_DATA, "fidelity")
    assert not runs(given) & runs(items + fidelity)
    # A word or a stop is at least a token.
    assert sum(len(re.findall(r"\w+|[.,]", text)) for text in fidelity) > SETTINGS.fidelity_tokens


def test_the_written_queries_have_the_prompts_of_the_real_ones_and_are_split_three_ways():
    mix = open_queries("offline", NO_DATA)
    splits = [[s for s in split if s.prompt] for split in (mix.train(), mix.validation(), mix.calibration())]
    asked = [sample.prompt for split in splits for sample in split]
    assert len(set(asked)) == len(asked) == len(written.rows("instructions")) + len(written.rows("exam"))
    for split in splits:
        assert 0.5 < fmean(sample.prompt.endswith("### Response:") for sample in split) < 1
    (wind,) = (sample for split in splits for sample in split if "renewable resource" in sample.question)
    assert wind.answer.endswith("Wind")
    assert not mix.own


def test_the_nightly_items_and_queries_are_those_of_the_stored_baselines():
    identities = [open_task(name, TaskOptions(NO_DATA)).identity() for name in resolve_settings({}, "nightly").tasks]
    assert identities == ["480a9485516e54a0", "522de3213ad7f80f"]
    assert open_queries("nightly-text", NO_DATA).digest() == "b13d0513e9d9e224"
