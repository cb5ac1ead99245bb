"""The language model in a multimodal checkpoint gives the logits that transformers and peft give."""

import copy
import json

import peft
import pytest
import torch
import transformers as tf

import bench
from bench import testing as tiny
from bench.models.forward import examine
from bench.models.loading.networks import load_codec, load_network, load_skeleton
from bench.models.loading.source import find_model

IDS = (1, 40, 50, 60, 70, 80)
TEXT = {**tiny.GROUPED, "num_hidden_layers": 2, "vocab_size": tiny.VOCAB, "head_dim": 8, "initializer_range": 0.2}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = {**SMALL, "image_size": 16, "patch_size": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
FAMILIES = {
    "mistral3": ({"model_type": "mistral"}, {"model_type": "pixtral", "head_dim": 8, **VISION}),
    "llava": ({"model_type": "llama"}, {"model_type": "clip_vision_model", **VISION}),
    "qwen2_5_vl": ({"rope_parameters": MROPE}, QWEN_VISION),
    "qwen3_5": ({"rope_parameters": MROPE, "layer_types": ["full_attention"] * 2}, QWEN_VISION),
    "llama4": (
        {"intermediate_size_mlp": 64, "num_local_experts": 2},
        {**VISION, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
}


def save(folder, family, tied=False):
    text, vision = copy.deepcopy(FAMILIES[family])
    tie = {"tie_word_embeddings": tied}
    config = tf.AutoConfig.for_model(family, text_config={**TEXT, **text, **tie}, vision_config=vision, **tie)
    torch.manual_seed(0)
    tf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def assert_same_logits(folder, reference):
    source = find_model(str(folder))
    network = examine(load_network(source, "cpu", "float32"))
    found = network.run(network.anatomy.whole, bench.Batch([bench.Query(IDS)]))
    torch.testing.assert_close(found, reference.eval()(input_ids=torch.tensor([IDS])).logits[0], atol=1e-4, rtol=0)
    assert dict(load_skeleton(source).named_parameters()).keys() == dict(network.net.named_parameters()).keys()


@pytest.mark.parametrize(("family", "tied"), [*((family, False) for family in FAMILIES), ("qwen3_5", True)])
def test_a_checkpoint_and_an_adapter_of_its_multimodal_class_load(family, tied, tmp_path):
    if family == "llama4" and tf.__version__.startswith("5.24."):
        pytest.skip("transformers 5.24 can't run its multimodal class on text alone")
    stock = tf.AutoModelForImageTextToText.from_pretrained(save(tmp_path / "model", family, tied))
    assert_same_logits(tmp_path / "model", stock)
    tuned = peft.get_peft_model(stock, peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj", "v_proj"]))
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same_logits(tmp_path / "adapter", tuned)


def test_an_adapter_of_the_text_class_loads_too(tmp_path):
    text = tf.AutoModelForCausalLM.from_pretrained(save(tmp_path / "model", "qwen3_5"))
    tuned = peft.get_peft_model(text, peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj"]))
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same_logits(tmp_path / "adapter", tuned)


def test_a_head_of_its_own_is_kept_where_the_configuration_says_that_it_is_tied(tmp_path):
    stock = tf.AutoModelForImageTextToText.from_pretrained(save(tmp_path, "mistral3"))
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "tie_word_embeddings": True}))
    assert_same_logits(tmp_path, stock)


def test_a_template_that_was_saved_for_the_processor_is_used(tmp_path):
    (save(tmp_path, "mistral3") / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT}))
    codec = load_codec(find_model(str(tmp_path)), chat=True)
    assert codec.render([{"role": "user", "content": "Hi"}]) == "<s>[user] Hi\n[assistant] "


def test_a_model_that_needs_an_image_is_refused_for_that(tmp_path):
    config = tf.Blip2Config(text_config={"model_type": "llama", **TEXT}, vision_config=VISION, qformer_config=SMALL)
    tf.Blip2ForConditionalGeneration(config).save_pretrained(tmp_path)
    with pytest.raises(bench.InputError, match="doesn't run on text alone"):
        load_network(find_model(str(tmp_path)), "cpu", "float32")


def test_it_is_attacked_copied_and_exported(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = save(tmp_path / "model", "mistral3", tied=True)
    settings = world.settings(model=str(model), limit=8)
    (record,) = bench.run("darknetz", "sem", save_replica=tmp_path / "copy", **settings)
    assert record.status == "ok", record.reason
    assert_same_logits(tmp_path / "copy", tf.AutoModelForImageTextToText.from_pretrained(tmp_path / "copy"))
    bench.export("darknetz", tmp_path / "export", **settings)
    served, stock = bench.load_export(tmp_path / "export").net, tf.AutoModelForImageTextToText.from_pretrained(model)
    torch.testing.assert_close(served(torch.tensor([IDS])).logits, stock(torch.tensor([IDS])).logits)
