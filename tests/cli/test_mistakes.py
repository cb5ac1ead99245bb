"""Each mistake gets status 2, its cause and a fix, before any cell starts."""

import json
import shutil
from unittest import mock

import pytest
import transformers
from huggingface_hub import errors

from bench import testing as tiny

CELL = ["--defense", "darknetz", "--attack", "sem"]


def refused(command, *arguments):
    status, out, error = command(*arguments)
    assert (status, out) == (2, "")
    assert "Traceback" not in error
    assert "[1/" not in error
    return error


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--attack", "sme"], "Did you mean 'sem'"),
        (["--attack", "sem:rate=1"], "Choose from: batch"),
        (["--attack", "sem:batch=0"], "batch can't be '0'"),
        (["--attack", "sem:lr=" + "[" * 5000], "lr can't be"),
        (["--plugin", "absent.py"], "no plugin file"),
        (["--data-dir", "absent"], "does not exist"),
        (["--model", "./absent"], "no model folder"),
        (["--out", "/dev/null/results"], "Choose another --out"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_flags(flags, words, world, command):
    assert words in refused(command, "run", *CELL, *world.flags(), *flags)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("seeds: [1", "Correct the YAML"),
        ("seeds: 1\nseeds: 2", "duplicate"),
        ("seeds: 1\nseed: 2", "set twice"),
        ("defaults: {SEM: {lr: 1}, sem: {lr: 2}}", "sem is set twice"),
        ("defaults: {1: {}}", "no plugin '1'"),
        ("limit: true", "give a number"),
        ("limit: !!int [1]", "line 1: expected a scalar"),
        ("limit: !!bool x", "not valid YAML"),
        ("limit: !!timestamp x", "limit can't be 'x'"),
        ("limit: !!python/object/apply:os.getcwd []", "Correct the YAML"),
        ("limit: " + "[" * 31 + "]" * 31, "limit of 30"),
        ("#" * 256_001, "256,000 bytes"),
        (f"seeds: {list(range(10_001))}", "limit of 10,000"),
        (f"models: {[f'm{n}' for n in range(1001)]}", "limit of 1,000"),
    ],
    ids=lambda value: value[:20],
)
def test_configs(text, words, world, command, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    assert words in refused(command, "run", *CELL, "--config", "c.yaml", *world.flags())


def test_a_task_file_with_a_key_twice(world, command, tmp_path):
    (tmp_path / "t.yaml").write_text("task: mine\nprocess_docs: !function utils.f\ntask: other\n")
    assert "duplicate" in refused(command, "run", *CELL, *world.flags(), "--tasks", "t.yaml")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise ValueError('planted')", "fails to import"),
        ("x = 1", "defines no subclass"),
        ("import bench\nclass D(bench.Defense):\n name = '../x'\n def protect(self, v, c): ...", "lower-case letters"),
    ],
)
def test_plugins(source, words, world, command, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    assert words in refused(command, "run", *CELL, *world.flags(), "--plugin", "mine.py")


def rewritten(config):
    return lambda folder: config.save_pretrained(folder)


def with_remote_code(folder):
    (folder / "remote.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()\n")
    mapped = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": mapped}))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (rewritten(transformers.BertConfig()), "not a decoder-only"),
        (rewritten(transformers.T5Config()), "not a decoder-only"),
        (lambda folder: tiny.network(vocab_size=100).save_pretrained(folder), "doesn't fit"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("{"), "is damaged"),
        (with_remote_code, "can't read the configuration"),
    ],
)
def test_models(spoil, words, world, command, tmp_path):
    spoil(shutil.copytree(world.model, tmp_path / "m"))
    assert words in refused(command, "run", *CELL, *world.flags(), "--model", "m")
    assert not (tmp_path / "m" / "ran").exists()


def test_a_gated_model(world, command, monkeypatch):
    def gated(*_, **__):
        raise errors.GatedRepoError("", response=mock.MagicMock())

    monkeypatch.setattr("huggingface_hub.snapshot_download", gated)
    assert "hf auth login" in refused(command, "run", *CELL, *world.flags(), "--model", "some/model")


def test_a_submission_with_no_dataset_is_told_how_to_try_the_steps(world, command):
    submit = ["submit", "--defense", "darknetz", "--model", world.model]
    assert "add --profile nightly" in refused(command, *submit)
    assert "nightly" not in refused(command, *submit, "--profile", "quick")


def test_a_source_with_credentials_is_not_published(command):
    assert "without it" in refused(
        command, "submit", "--defense", "solid", "--source", "git+https://me:pw@example.com/x"
    )
