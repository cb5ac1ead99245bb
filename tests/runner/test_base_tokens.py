"""A base is accepted only if its tokens have the numbers that they have in the victim."""

import json

import peft
import pytest
import transformers

import bench
from bench import testing as tiny


def swap(folder, first="a", second="b"):
    """Exchange the numbers of two tokens."""
    file = folder / "tokenizer.json"
    saved = json.loads(file.read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    file.write_text(json.dumps(saved))
    return folder


def with_added(folder, tokens, rows):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(tokens)
    tokenizer.save_pretrained(tiny.save(folder, vocab_size=tiny.VOCAB + rows))
    return str(folder)


COMMANDS = {
    "run": lambda out, **settings: bench.run("darknetz", "base-fill", out=out, **settings),
    "recommend": lambda out, **settings: bench.recommend(enclave_mb=1.0, out=out, **settings),
    "export": lambda out, **settings: bench.export("darknetz", out, **settings),
    "evaluate": lambda out, **settings: bench.evaluate(out=out, **settings),
    "customize": lambda out, **settings: bench.customize("darknetz", data=settings["queries"], out=out, **settings),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_base_that_numbers_its_tokens_otherwise_is_refused(name, world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = swap(tiny.save(tmp_path / "base"))
    with pytest.raises(bench.InputError, match="different tokenizers: 'b' is number"):
        COMMANDS[name](tmp_path / "out", **world.settings(base=str(base)))


def test_an_adapter_whose_tokenizer_is_not_its_bases_is_refused(world, tmp_path):
    net = transformers.AutoModelForCausalLM.from_pretrained(world.model)
    peft.get_peft_model(net, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    tiny.tokenizer().save_pretrained(tmp_path / "adapter")
    with pytest.raises(bench.InputError, match=r"different tokenizers.*Merge the adapter"):
        world.run("darknetz", "base-fill", tmp_path / "out", model=str(swap(tmp_path / "adapter")))


def test_added_tokens_in_another_order_are_refused(world, tmp_path):
    model, base = with_added(tmp_path / "m", ["<a>", "<b>"], 2), with_added(tmp_path / "b", ["<b>", "<a>"], 2)
    with pytest.raises(bench.InputError, match="'<b>' is number 259 in the base, and number 260"):
        world.run("darknetz", "base-fill", tmp_path / "out", model=model, base=base)


@pytest.mark.parametrize(("tokens", "rows"), [([], 0), ([], 1), (["<reserved>"], 1)])
def test_tuning_may_add_a_token_or_rename_a_reserved_one(tokens, rows, world, tmp_path):
    model, base = with_added(tmp_path / "m", ["<think>"], 1), with_added(tmp_path / "b", tokens, rows)
    (record,) = world.run("darknetz", "base-fill", tmp_path / "out", model=model, base=base, limit=4)
    assert record.status == "ok", record.reason
