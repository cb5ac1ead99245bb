"""Only the files that loading reads are fetched and hashed."""

import fnmatch
import shutil
from types import SimpleNamespace

import pytest
import torch

from bench import testing as tiny
from bench.common.hashing import digest, file_digest
from bench.models.loading.source import find_model
from bench.serving.keys import Key

UNREAD = ["all_results.json", "trainer_state.json", "params.json", "consolidated.safetensors", "model.fp16.safetensors"]
COMMIT = "a" * 40


def save(folder, layout):
    net = tiny.network("phi")
    net.save_pretrained(folder, max_shard_size="60KB" if layout == "shards" else "1GB")
    tiny.tokenizer().save_pretrained(folder)
    for name in ("vocab.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"):
        (folder / name).write_text("{}")
    if layout == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save(net.state_dict(), folder / "pytorch_model.bin")
    return {file.name for file in folder.iterdir()}


def add_unread(folder, layout):
    for name in UNREAD + ["pytorch_model.bin", "pytorch_model.bin.index.json"] * (layout != "pickle"):
        (folder / name).write_text("{}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub's client. It copies from `repository` to `snapshot`."""
    from huggingface_hub import errors

    hub = SimpleNamespace(repository=tmp_path / "repository", snapshot=tmp_path / COMMIT, listed=False, requests=0)
    hub.snapshot.mkdir()

    def snapshot_download(name, allow_patterns, local_files_only=False, **_):
        if not local_files_only:
            hub.listed, hub.requests = True, hub.requests + 1
            for file in hub.repository.iterdir():
                if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                    shutil.copy(file, hub.snapshot)
        return hub.snapshot

    def get_cached_repo_tree(name, revision):
        if not hub.listed:
            raise errors.CachedRepoTreeNotFoundError(name)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", get_cached_repo_tree)
    return hub


@pytest.mark.parametrize("layout", ["whole", "shards", "pickle"])
def test_the_digest_and_the_key_cover_each_saved_file_and_no_other(layout, tmp_path):
    saved = save(tmp_path, layout)
    key = Key.of_checkpoint(find_model(str(tmp_path)))
    add_unread(tmp_path, layout)
    source = find_model(str(tmp_path))
    assert source.digest == digest({name: file_digest(tmp_path / name) for name in saved}, None)
    assert Key.of_checkpoint(source) == key


@pytest.mark.parametrize("layout", ["whole", "shards", "pickle"])
def test_the_weights_are_fetched_in_one_format(layout, hub):
    saved = save(hub.repository, layout)
    add_unread(hub.repository, layout)
    find_model("some/model")
    assert {file.name for file in hub.snapshot.iterdir()} == saved


def test_a_cache_that_another_program_filled_in_part_is_completed_once(hub):
    save(hub.repository, "whole")
    shutil.copytree(hub.repository, hub.snapshot, dirs_exist_ok=True)
    (hub.snapshot / "generation_config.json").unlink()  # AutoModel doesn't fetch it.
    wanted = find_model(str(hub.repository)).digest
    assert (find_model("some/model").digest, find_model("some/model").digest, hub.requests) == (wanted, wanted, 1)
