"""Prompts and answers are what the model's chat template writes."""

from importlib.util import find_spec
from itertools import product
from pathlib import Path

import datasets
import pytest
import torch
from world import write

import bench
from bench import testing as tiny
from bench.data.samples import Sample, conversation
from bench.models.codec import Codec
from bench.models.inference import likelihood
from bench.models.inference.generation import generate
from bench.models.inference.predictor import Predictor
from bench.models.loading.networks import load_codec
from bench.models.loading.source import find_model
from bench.runner.corpus import tokenize
from bench.tasks.lm_eval.questions import Subtask, ask

TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}</turn>\n{% endfor %}"
OPENER = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
USER = {"role": "user", "content": "Why?"}
THOUGHT = "<think>\nHm.\n</think>\n\nSo."


def tokenizer_with(template):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>", "</turn>"]})
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (TURNS + OPENER, "So.</turn>"),
        ("{{ bos_token }}" + TURNS + OPENER, "So.</turn>"),
        (TURNS + "{{ '<turn>assistant\n' }}", "So.</turn>"),
        (TURNS + "{% if add_generation_prompt %}<turn>assistant{% endif %}", "\nSo.</turn>"),
        (TURNS.replace("</turn>", "\nEND") + OPENER, "So.\nEND"),
        (
            "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
            "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}",
            " So. </s>",
        ),
    ],
)
def test_a_query_is_the_templates_own_tokens(template, answer):
    tokenizer = tokenizer_with(template)
    query = tokenize(Codec(tokenizer, chat=True), Sample("Why?", "So.\n"), 200)
    prompt = tokenizer.apply_chat_template([USER], add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template([USER, {"role": "assistant", "content": "So.\n"}])["input_ids"]
    assert (list(query.ids[: query.answer]), list(query.ids)) == (prompt, whole[: len(query)])
    assert tokenizer.decode(query.ids[query.answer :]) == answer


def test_plain_text_keeps_its_bos_and_a_long_chat_gains_none():
    codec = Codec(tokenizer_with(TURNS + OPENER), chat=True)
    assert codec.tokenizer.decode(tokenize(codec, Sample("", "Some text"), 64).ids) == "<s>Some text"
    long = tokenize(codec, Sample("x" * 100, "So."), 20)
    assert codec.tokenizer.decode(long.ids) == "xxx</turn>\n<turn>assistant\nSo.</turn>"


def trl_templates():
    """Those that models were published with. trl's variants for training write the same prompts."""
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    return {file.stem: file.read_text() for file in sorted(folder.glob("*.jinja")) if "training" not in file.stem}


def reasoning_codec(name):
    tokenizer = tokenizer_with(trl_templates()[name])
    tokenizer.add_tokens(["<think>", "</think>"])
    return Codec(tokenizer, chat=True)


def finished(tokenizer, answer, turns=(USER,), parts=False):
    chat = [*turns, {"role": "assistant", "content": answer}]
    if parts:
        chat = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in chat]
    return tokenizer.apply_chat_template(chat, tokenize=False)


def test_a_query_is_the_finished_chat_in_every_template_that_trl_ships():
    tokenizer, wrong = reasoning_codec("qwen3").tokenizer, []
    for name, template in trl_templates().items():
        # With the date written out, transformers' own text is the same on every day too.
        tokenizer.chat_template = template.replace("strftime_now", "'today'.format")
        codec, parts = Codec(tokenizer, chat=True), name.startswith(("idefics", "llava", "smolvlm"))
        for turns, answer in product(
            [[USER], [USER, {"role": "assistant", "content": THOUGHT}, USER]], ["So.", THOUGHT]
        ):
            query = tokenize(codec, conversation(turns, answer), 10_000)
            wanted = tokenizer.encode(finished(tokenizer, answer, turns, parts).rstrip(), add_special_tokens=False)
            written = tokenizer.decode(query.ids[query.answer :])
            request = bench.encode_pair(codec, *codec.render_answer(turns, answer))
            scored = request.context + request.continuation
            if (
                list(query.ids) != wanted
                or "So." not in written
                or "Why?" in written
                or scored != wanted[: len(scored)]
            ):
                wrong.append((name, len(turns), answer))
    assert len(trl_templates()) > 50
    assert not wrong


def test_generation_opens_the_thought_and_a_scored_choice_follows_its_end():
    from lm_eval.api.task import ConfigurableTask

    codec = reasoning_codec("qwen3_5_think")

    def context(**settings):
        rows = {"test": datasets.Dataset.from_list([{"q": "Why?", "a": "So."}])}
        fields = {"task": "t", "test_split": "test", "doc_to_text": "q", "doc_to_target": "a", **settings}
        task = ConfigurableTask(config={**fields, "custom_dataset": lambda **_: rows})
        return ask([Subtask(task, {0: 0})], codec)[0].requests[0].args[0]

    generating = codec.tokenizer.apply_chat_template([USER], add_generation_prompt=True, tokenize=False)
    assert context(output_type="generate_until") == generating
    assert context(output_type="loglikelihood") == finished(codec.tokenizer, "So.").partition("So.")[0] != generating


def test_the_opening_of_a_long_thought_is_scored_as_it_stands_in_the_whole_chat(tmp_path, monkeypatch):
    codec, scored = reasoning_codec("qwen3_5_think"), []
    answers = [f"<think>\n{f'Step {n}. ' * 40}\n</think>\n\nSo." for n in range(4)]
    rows = [{"prompt": f"Why {n}?", "answer": answer} for n, answer in enumerate(answers)]
    model = tiny.save(tmp_path / "model", vocab_size=len(codec.tokenizer))
    codec.tokenizer.save_pretrained(model)
    encode = likelihood.encode_pairs
    monkeypatch.setattr(
        likelihood, "encode_pairs", lambda own, pairs: scored.extend(map("".join, pairs)) or encode(own, pairs)
    )
    items = str(write(tmp_path / "items.jsonl", rows))
    bench.evaluate(model=str(model), profile="offline", eval_data=items, chat_template=True, out=tmp_path / "out")
    chats = [
        finished(codec.tokenizer, a, [{"role": "user", "content": row["prompt"]}]) for row in rows for a in answers
    ]
    assert scored
    assert all("Step" in text and any(chat.startswith(text) for chat in chats) for text in scored)


def test_the_date_is_the_same_on_every_day():
    dated = "\n{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') + strftime_now('|%A') }}{% endif %}"
    tokenizer = tokenizer_with(dated + TURNS)
    codec, wanted = Codec(tokenizer, chat=True), "\n26 Jul 2024|Friday<turn>user\nWhy?"
    assert (codec.render([USER]), codec.render_unfinished([USER])) == (f"{wanted}</turn>\n", wanted)
    assert tokenizer.chat_template == dated + TURNS


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% if messages[0].role == 'system' %}{{ raise_exception('not that') }}{% endif %}" + TURNS, "not that"),
        (TURNS.replace("in messages", "in messages if m.role != 'system'"), "leaves out a system turn"),
        (TURNS + "{{ 1 + messages[0].content }}", "unsupported operand"),
        ("{% for %}", "refuses a chat"),
    ],
)
def test_turns_that_dont_fit_the_template_are_wrong_input(template, words):
    sample = conversation([{"role": "system", "content": "Be brief."}, USER], "So.")
    with pytest.raises(bench.InputError, match=words):
        sample.context(Codec(tokenizer_with(template), chat=True).render)


def test_a_token_that_the_model_has_no_row_for_is_named_once_it_is_used(tmp_path):
    tokenizer_with(TURNS + OPENER).save_pretrained(tiny.save(tmp_path))
    source = find_model(str(tmp_path))
    plain = load_codec(source, chat=False)
    assert plain.decode(plain.encode("Why?")) == "Why?"
    with pytest.raises(bench.InputError, match="'<turn>' is number 259"):
        plain.encode("a <turn>")
    with pytest.raises(bench.InputError, match="'</turn>' is number 260"):
        load_codec(source, chat=True)


@pytest.mark.parametrize(("chat", "eos", "length"), [(False, 2, 4), (False, [2, 260], 0), (True, 2, 0)])
def test_generation_stops_at_the_configured_ids_and_at_the_end_of_a_turn(chat, eos, length):
    net = tiny.network("phi", vocab_size=261)
    net.lm_head.bias[260], net.generation_config.eos_token_id = torch.tensor(99.0), eos
    predictor = Predictor(net, Codec(tokenizer_with(TURNS + OPENER), chat))
    assert generate(predictor, [[1, 5]], 4) == [[260] * length]
