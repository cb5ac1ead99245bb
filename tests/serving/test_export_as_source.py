"""An export that is loaded again does what stock transformers does with its source."""

import pytest
import torch
from edits import edit_json
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import bench
from bench import testing as tiny

IDS = torch.arange(20, 32)[None]
CHAT = [{"role": "user", "content": "Why?"}]


def reloaded(source, defense="darknetz", **settings):
    out, small = source.with_name("export"), {"profile": "offline", "tasks": "nightly_next_word", "limit": 2}
    bench.export(defense, out, results=source.with_name("results"), model=source, device="cpu", **small, **settings)
    return bench.load_export(out, device="cpu")


def is_tied(net):
    return net.get_output_embeddings().weight is net.get_input_embeddings().weight


def test_it_generates_by_its_sources_settings(tmp_path):
    source = tiny.save(tmp_path / "source")
    edit_json(source / "generation_config.json", repetition_penalty=1.7, max_new_tokens=12, temperature=0.6)
    unstopped = AutoModelForCausalLM.from_pretrained(source).generate(IDS)[0, IDS.shape[1] :].tolist()
    edit_json(source / "generation_config.json", eos_token_id=[2, unstopped[5]])
    stock, loaded = AutoModelForCausalLM.from_pretrained(source), reloaded(source)
    assert loaded.net.generate(IDS).tolist() == stock.generate(IDS).tolist() == [IDS[0].tolist() + unstopped[:6]]
    assert loaded.net.generation_config.to_diff_dict() == stock.generation_config.to_diff_dict()


def test_it_keeps_every_chat_template(tmp_path):
    source, tokenizer = tiny.save(tmp_path / "source"), tiny.tokenizer()
    tokenizer.chat_template = {"default": "é" + tiny.CHAT, "tool_use": "tools" + tiny.CHAT}
    tokenizer.save_pretrained(source)
    stock, codec = AutoTokenizer.from_pretrained(source), reloaded(source).codec
    assert codec.tokenizer.chat_template == stock.chat_template
    assert codec.render(CHAT) == stock.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("defense", ["darknetz", "fully-secured"])
@pytest.mark.parametrize("head", ["tied", "untied", "untied, though its config says tied", "an untied copy"])
def test_its_head_is_tied_as_its_sources_is(tmp_path, head, defense):
    source = tiny.save(tmp_path / "source", tie_word_embeddings=head == "tied")
    if "config" in head:
        edit_json(source / "config.json", tie_word_embeddings=True)
    if "copy" in head:
        weights = load_file(source / "model.safetensors")
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        save_file(weights, source / "model.safetensors", {"format": "pt"})
    stock, loaded = AutoModelForCausalLM.from_pretrained(source), reloaded(source, defense).net
    assert is_tied(loaded) == is_tied(stock)
    torch.testing.assert_close(loaded(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_keeps_each_buffer_with_its_layer(tmp_path, dtype):
    source = tiny.save(tmp_path / "source", hidden_act="xielu")
    weights = load_file(source / "model.safetensors")
    weights["model.layers.2.mlp.act_fn.beta"] += 1
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    stock, loaded = AutoModelForCausalLM.from_pretrained(source, dtype=dtype), reloaded(source, dtype=dtype).net
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(stock.named_buffers()), atol=0, rtol=0)
    for side, layers in {"public": [0, 1], "secured": [2]}.items():
        held = load_file(tmp_path / "export" / side / "weights.safetensors")
        assert [layer for layer in range(3) if f"model.layers.{layer}.mlp.act_fn.beta" in held] == layers
    torch.testing.assert_close(loaded(IDS).logits, stock(IDS).logits)


def test_an_adapter_that_unties_the_head_gives_pefts_logits(tmp_path):
    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "base"))
    torch.manual_seed(0)
    tuned = get_peft_model(base, LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "source")
    torch.testing.assert_close(reloaded(tmp_path / "source").net(IDS).logits, tuned(IDS).logits, atol=1e-4, rtol=0)
