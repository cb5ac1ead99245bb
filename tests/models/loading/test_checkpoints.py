"""Checkpoints that are quantised, unfetched or at odds with their configuration; downloads; and saved copies."""

import errno
import hashlib
import shutil

import httpx2
import huggingface_hub
import peft
import pytest
import torch
from adapters import loaded, logits, lora, tune
from edits import edit_json
from huggingface_hub.utils._http import default_client_factory
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PreTrainedTokenizerFast

import bench
from bench import testing as tiny
from bench.common.errors import DataUnavailable
from bench.models.loading.networks import load_config
from bench.models.loading.source import find_model
from bench.models.size import Shape
from bench.records.store import Store
from bench.runner.games.replicas import check_saved

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def add_tensors(folder, tensors):
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    save_file({**weights, **tensors}, folder / "model.safetensors", {"format": "pt"})


def quantise(folder, **options):
    config = BitsAndBytesConfig(**options)
    full = tiny.save(folder / "full", hidden_size=64, intermediate_size=128)
    net = AutoModelForCausalLM.from_pretrained(full, quantization_config=config, device_map="cpu")
    net.save_pretrained(folder / "packed")
    return folder / "packed"


def test_a_4_bit_checkpoint_and_an_adapter_on_it_are_dequantised_with_a_notice(tmp_path, caplog):
    packed = quantise(tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    # In training mode, bitsandbytes computes in float32 on every processor.
    stock = AutoModelForCausalLM.from_pretrained(packed, device_map="cpu").train()
    net = loaded(packed)
    assert "dequantised to float32" in caplog.text
    torch.testing.assert_close(logits(net), logits(stock), atol=1e-3, rtol=1e-3)
    net.save_pretrained(tmp_path / "saved")
    assert "quant" not in (tmp_path / "saved" / "config.json").read_text()
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(net))

    tune(tmp_path / "full", tmp_path / "adapter", lora())
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(packed))
    wanted = logits(peft.PeftModel.from_pretrained(stock, tmp_path / "adapter").train())
    torch.testing.assert_close(logits(loaded(tmp_path / "adapter")), wanted, atol=1e-3, rtol=1e-3)


def test_an_8_bit_checkpoint_has_its_weights_to_within_a_step(tmp_path):
    net, full = loaded(quantise(tmp_path, load_in_8bit=True)), loaded(tmp_path / "full")
    torch.testing.assert_close(net.state_dict(), full.state_dict(), atol=1 / 254, rtol=0)


@pytest.mark.parametrize("method", ["awq", "gptq", "fp8", "compressed-tensors", "unheard-of"])
def test_other_methods_are_refused_by_name(method, tmp_path):
    edit_json(tiny.save(tmp_path) / "config.json", quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(bench.InputError, match=rf"is quantised \({method}\)"):
        find_model(str(tmp_path))


def test_so_are_quantised_weights_that_the_configuration_doesnt_mention(tmp_path):
    add_tensors(tiny.save(tmp_path), {"model.layers.0.mlp.up_proj.weight": torch.ones(64, 32, dtype=torch.int8)})
    with pytest.raises(bench.InputError, match=r"is quantised \(I8 weights\)"):
        load_config(find_model(str(tmp_path)))
    (tmp_path / "model.safetensors").rename(tmp_path / "model.gguf")
    with pytest.raises(bench.InputError, match="GGUF"):
        find_model(str(tmp_path))


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "config.json", "chat_template.jinja"])
def test_a_git_lfs_pointer_is_named(file, tmp_path):
    (tiny.save(tmp_path) / file).write_text(POINTER)
    with pytest.raises(bench.InputError, match=f"{file} is a Git LFS pointer.*git lfs pull"):
        find_model(str(tmp_path))


def test_a_pointer_matters_only_in_a_file_that_is_read(tmp_path):
    tiny.network().save_pretrained(tmp_path, max_shard_size="50KB")
    tiny.tokenizer().save_pretrained(tmp_path)
    for unused in ("pytorch_model.bin", "tokenizer.model", "consolidated.safetensors"):
        (tmp_path / unused).write_text(POINTER)
    assert torch.equal(logits(loaded(tmp_path)), logits(tiny.network()))
    max(tmp_path.glob("model-*")).write_text(POINTER)
    with pytest.raises(bench.InputError, match="Git LFS pointer"):
        find_model(str(tmp_path))


@pytest.mark.parametrize("key", ["0.mlp.up_proj.bias", "3.mlp.up_proj.weight", "0.self_attn.q_norm.weight"])
def test_a_weight_that_the_model_would_leave_out_is_refused(key, tmp_path):
    add_tensors(tiny.save(tmp_path), {f"model.layers.{key}": torch.ones(64)})
    with pytest.raises(bench.InputError, match=f"holds model.layers.{key}"):
        loaded(tmp_path)


def test_a_value_head_and_an_old_mask_are_no_such_weights(tmp_path):
    extra = ["v_head.summary.weight", "transformer.h.0.attn.masked_bias", "transformer.h.0.attn.bias"]
    add_tensors(tiny.save(tmp_path, "gpt2"), {key: torch.ones(4) for key in extra})
    assert torch.equal(logits(loaded(tmp_path)), logits(tiny.network("gpt2")))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_counts_as_parameters_only_if_it_differs(factor, tmp_path):
    add_tensors(tiny.save(tmp_path), {"lm_head.weight": factor * tiny.network().lm_head.weight})
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert Shape.of(load_config(find_model(str(tmp_path)))).parameters == stock.num_parameters()
    assert torch.equal(logits(loaded(tmp_path)), logits(stock))


class Hub:
    """Stands in for the network, and serves one folder. Its first replies are `faults`."""

    COMMIT = "a" * 40

    def __init__(self, folder):
        self.folder, self.faults, self.asked = folder, [], []

    def __call__(self, request):
        path = request.url.path
        self.asked.append(path)
        if self.faults:
            if (fault := self.faults.pop()) == "slow":
                raise httpx2.ReadTimeout("slow", request=request)
            return httpx2.Response(fault)
        if "/tree/" in path:
            files = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"} for f in self.folder.iterdir()
            ]
            return httpx2.Response(200, json=files)
        file, headers = self.folder / path.rpartition("/")[2], {"X-Repo-Commit": self.COMMIT}
        if not file.exists():
            return httpx2.Response(404, headers={**headers, "X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        return httpx2.Response(200, headers={**headers, "ETag": hashlib.sha256(content).hexdigest()}, content=content)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    served = Hub(tiny.save(tmp_path / "served"))
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(served)))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("time.sleep", lambda _: None)
    yield served
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.mark.parametrize("fault", [429, 503, "slow"])
def test_a_download_outlasts_a_passing_fault_and_is_made_once(fault, hub):
    hub.faults = [fault] * 3
    source = find_model("some/model")
    assert (source.revision, source.digest) == (hub.COMMIT, find_model(str(hub.folder)).digest)
    hub.asked.clear()
    assert (find_model("some/model"), hub.asked) == (source, [])


@pytest.mark.parametrize(("fault", "words"), [(429, "HTTP 429"), ("slow", "ReadTimeout")])
def test_a_fault_that_lasts_is_an_error_that_switches_no_profile(fault, words, hub):
    hub.faults = [fault] * 99
    with pytest.raises(bench.InputError, match=words) as raised:
        find_model("some/model")
    assert not isinstance(raised.value, DataUnavailable)


def test_a_model_that_will_be_refused_is_not_downloaded(hub):
    edit_json(hub.folder / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(bench.InputError, match="awq"):
        find_model("some/model")
    assert all(path.endswith("/config.json") for path in hub.asked)


def test_an_adapter_is_downloaded_too(hub, tmp_path):
    tuned = tune(hub.folder, tmp_path / "adapter", lora())
    hub.folder = tmp_path / "adapter"
    torch.testing.assert_close(logits(loaded("some/adapter")), logits(tuned), atol=1e-4, rtol=1e-4)


def test_a_saved_copy_generates_as_its_source(world, tmp_path):
    source = shutil.copytree(world.model, tmp_path / "source")
    # A temperature without sampling is common, and transformers is strict about it when it saves.
    settings = {"eos_token_id": [2, 50], "repetition_penalty": 1.7, "temperature": 0.6, "suppress_tokens": [2]}
    edit_json(source / "generation_config.json", **settings, _from_model_config=False)
    copies = tmp_path / "copies"
    records = world.run("none", "untrained", tmp_path / "out", model=source, seeds=[1, 2], save_replica=copies)

    def behaviour(folder):
        net, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "Why?"}], return_tensors="pt")
        return (
            net.generate(**chat, max_new_tokens=12).tolist(),
            net.generation_config.eos_token_id,
            net.num_parameters(),
        )

    assert [behaviour(copy) for copy in copies.iterdir()] == [behaviour(source)] * 2
    check_saved(copies, records)


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left"), SafetensorError("No space left"), Exception("No space left")]
)
def test_a_full_disk_loses_the_copy_whole_and_keeps_the_record(error, world, tmp_path, monkeypatch, caplog):
    def full(*_, **__):
        raise error

    monkeypatch.setattr(PreTrainedTokenizerFast, "save_pretrained", full)
    with pytest.raises(bench.InputError, match="didn't take the copy"):
        world.run("none", "untrained", tmp_path / "out", save_replica=tmp_path / "copy")
    (record,) = Store(tmp_path / "out").records()
    with pytest.raises(bench.InputError, match=f"{record.id}.*Make room"):
        check_saved(tmp_path / "copy", [record])
    assert (record.status, record.metrics["agreement"], list((tmp_path / "copy").iterdir())) == ("ok", 1, [])
    assert "No space left" in caplog.text
