"""Prompts and answers are what the model's chat template writes."""

import pytest
import torch

import bench
from bench.data.samples import Sample, conversation
from bench.models.codec import Codec
from bench.models.inference.generation import generate
from bench.models.inference.predictor import Predictor
from bench.models.loading.networks import load_codec
from bench.models.loading.source import find_model
from bench.runner.corpus import tokenize
from bench.workflows.check import tiny

TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}</turn>\n{% endfor %}"
OPENER = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
USER = {"role": "user", "content": "Why?"}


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


def test_an_answer_keeps_the_text_that_a_template_would_cut_from_it():
    codec = Codec(tokenizer_with(TURNS.replace(" | trim", ".split('</think>')[-1]") + OPENER), chat=True)
    assert Sample("Why?", "Hm.</think>So.").completion(codec.render) == "Hm.</think>So."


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
