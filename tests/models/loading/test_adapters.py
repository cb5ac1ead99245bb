"""An adapter gives peft's own unmerged logits, or is refused."""

import peft
import pytest
import torch
from adapters import loaded, logits, lora, tune
from edits import edit_json
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationConfig

import bench
from bench import testing as tiny
from bench.models.loading.networks import load_codec, load_config, with_rows
from bench.models.loading.source import find_model
from bench.models.size import Shape

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


BOTH = ["embed_tokens", "lm_head"]
MORE, FEWER = tiny.VOCAB + 2, tiny.VOCAB - 2
# The family, the adapter, the resized vocabulary, and whether the head ends up tied.
KINDS = {
    "tied embeddings": ("llama", lora("embed_tokens"), None, False),
    "tied head": ("llama", lora("lm_head"), None, False),
    "both, apart": ("llama", lora(*BOTH), None, False),
    "both, together": ("llama", lora(*BOTH, ensure_weight_tying=True), None, True),
    "saved embeddings": ("llama", lora(modules_to_save=BOTH[:1]), None, False),
    "saved together": ("llama", lora(modules_to_save=BOTH, ensure_weight_tying=True), None, True),
    "saved norm": ("llama", lora(modules_to_save=["norm"]), None, True),
    "trainable tokens": ("llama", lora(trainable_token_indices=[5, 9]), None, True),
    "trainable new tokens": ("llama", lora(trainable_token_indices=[MORE - 2, MORE - 1]), MORE, True),
    "added and saved": ("phi", lora(modules_to_save=BOTH), MORE, False),
    "added and tied": ("llama", lora(), MORE, True),
    "added with lora": ("llama", lora(*BOTH), MORE, False),
    "padding cut off": ("gpt_neox", lora("dense"), FEWER, False),
    "scaled embeddings": ("gemma2", lora("embed_tokens", "q_proj"), None, False),
    "dora": ("llama", lora("q_proj", "lm_head", use_dora=True), None, False),
    "biases": ("phi", lora(bias="all", lora_bias=True), None, False),
    "pissa": ("llama", lora(init_lora_weights="pissa"), None, True),
    "conv1d": ("gpt2", lora("c_attn", "wte", use_rslora=True), None, False),
    "ia3": ("phi", peft.IA3Config(target_modules=["k_proj", "fc2"], feedforward_modules=["fc2"]), None, False),
    "loha": ("llama", peft.LoHaConfig(r=2, target_modules=["v_proj"]), None, True),
    "vera": ("llama", peft.VeraConfig(r=4, target_modules=["q_proj"]), None, True),
    "norms": ("llama", peft.LNTuningConfig(target_modules=["input_layernorm"]), None, True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_pefts_logits_and_so_does_its_saved_merge(kind, tmp_path):
    family, config, rows, tied = KINDS[kind]
    wanted = logits(tune(tiny.save(tmp_path / "base", family), tmp_path / "adapter", config, rows))
    net = loaded(tmp_path / "adapter")
    torch.testing.assert_close(logits(net), wanted, atol=1e-4, rtol=1e-4)
    assert (net.get_input_embeddings().weight is net.get_output_embeddings().weight) == tied
    assert Shape.of(load_config(find_model(str(tmp_path / "adapter")))).parameters == net.num_parameters()
    net.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), logits(net))


@pytest.mark.parametrize("kind", ["tied head", "dora", "added and saved", "trainable tokens", "ia3"])
def test_in_bfloat16_the_weights_are_the_float32_merge_rounded(kind, tmp_path):
    family, config, rows, _ = KINDS[kind]
    tiny.network(family).bfloat16().save_pretrained(tmp_path / "base")
    tune(tmp_path / "base", tmp_path / "adapter", config, rows, size=0.3)
    half, full = (loaded(tmp_path / "adapter", dtype).state_dict() for dtype in ("bfloat16", "float32"))
    torch.testing.assert_close(half, {name: value.bfloat16() for name, value in full.items()}, atol=4e-3, rtol=2e-2)


def test_an_adapter_that_bfloat16_would_round_away_is_refused(tmp_path):
    tiny.network().bfloat16().save_pretrained(tmp_path / "base")
    tuned = tune(tmp_path / "base", tmp_path / "adapter", lora("v_proj", "up_proj", "down_proj"), size=1.5e-3)
    with pytest.raises(bench.InputError, match="--dtype float32"):
        loaded(tmp_path / "adapter", "bfloat16")
    torch.testing.assert_close(logits(loaded(tmp_path / "adapter")), logits(tuned), atol=1e-5, rtol=1e-5)


def test_a_merge_that_goes_wrong_is_caught(tmp_path, monkeypatch):
    tune(tiny.save(tmp_path / "base"), tmp_path / "adapter", lora())
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(bench.InputError, match="other logits than peft does: they are off by 100%"):
        loaded(tmp_path / "adapter")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda weights: {key.replace("model.model", "model._orig_mod.model"): v for key, v in weights.items()},
        lambda weights: {key: v for key, v in weights.items() if "layers.1" not in key},
        lambda weights: {key: v for key, v in weights.items() if "lm_head" not in key},
        lambda weights: {**weights, "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(2, 32)},
    ],
)
def test_an_adapter_that_loads_in_part_is_refused(spoil, tmp_path):
    tune(tiny.save(tmp_path / "base"), tmp_path / "adapter", lora(modules_to_save=["lm_head"]))
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({key: value.clone() for key, value in spoil(load_file(file)).items()}, file)
    with pytest.raises(bench.InputError, match="doesn't load whole"):
        loaded(tmp_path / "adapter")


def test_added_tokens_whose_rows_were_not_saved_are_refused(tmp_path):
    config = lora(modules_to_save=["embed_tokens"])
    tune(tiny.save(tmp_path / "base", "phi"), tmp_path / "adapter", config, MORE, save_embedding_layers=False)
    with pytest.raises(bench.InputError, match="doesn't hold all their rows of lm_head"):
        loaded(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PREFIX_TUNING"),
        (lora(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "alora_invocation_tokens"),
        (lora(layer_replication=[(0, 2), (1, 3)]), "layer_replication"),
        (lora(task_type="SEQ_CLS"), "SEQ_CLS"),
    ],
)
def test_other_kinds_are_refused_by_name_before_any_weight_is_read(config, words, tmp_path):
    tune(tiny.save(tmp_path / "base"), tmp_path / "adapter", config)
    with pytest.raises(bench.InputError, match=words):
        load_config(find_model(str(tmp_path / "adapter")))


def test_a_pickled_adapter_with_its_own_template_and_generation_config(tmp_path):
    folder = tmp_path / "adapter"
    tuned = tune(tiny.save(tmp_path / "base"), folder, lora(), MORE, safe_serialization=False)
    GenerationConfig(eos_token_id=[2, 7]).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}>{{ m.content }}{% endfor %}")
    net = loaded(folder)
    torch.testing.assert_close(logits(net), logits(tuned), atol=1e-4, rtol=1e-4)
    assert net.generation_config.eos_token_id == [2, 7]
    assert load_codec(find_model(str(folder)), True).render([{"role": "user", "content": "Hi"}]) == ">Hi"


def test_an_adapter_of_an_adapter_is_refused(tmp_path):
    tune(tiny.save(tmp_path / "base"), tmp_path / "adapter", lora())
    file = tmp_path / "adapter" / "adapter_config.json"
    edit_json(file, base_model_name_or_path=str(file.parent))
    with pytest.raises(bench.InputError, match="is an adapter too"):
        find_model(str(file.parent))


def test_a_base_gets_the_rows_of_a_resized_model():
    base = {"more": torch.tensor([[1.0, 2.0], [3.0, 6.0]]), "fewer": torch.tensor([1.0, 2.0])}
    fitted = {name: with_rows(base[name], shape) for name, shape in {"more": (3, 2), "fewer": (1,)}.items()}
    assert {name: value.tolist() for name, value in fitted.items()} == {"more": [[1, 2], [3, 6], [2, 4]], "fewer": [1]}


def test_an_attack_starts_from_the_base_of_an_adapter_with_added_tokens(world, tmp_path):
    tuned = tune(world.model, tmp_path / "adapter", lora(modules_to_save=BOTH), MORE, size=0.02)
    (record,) = world.run("darknetz", "base-init", tmp_path / "out", model=tmp_path / "adapter", flops=1e9)
    assert (record.status, record.parameters) == ("ok", tuned.merge_and_unload().num_parameters())
