"""How the victim and the models made from it are named, and how much memory they take."""

import gc
import weakref
from collections import Counter
from dataclasses import replace

import offloading
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import bench
from bench import testing as tiny
from bench.common.cache_kinds import ResultsCache
from bench.common.hashing import digest, file_digest
from bench.models.forward import Network
from bench.models.loading import source
from bench.models.ties import untie
from bench.models.weights import copy_with_weights
from bench.runner.callbacks import Callbacks
from bench.runner.loaded_victim import LoadedVictim
from bench.runner.standalone import load_victim
from bench.serving.keys import Key

UP, GATE = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "gate"))


@pytest.fixture(scope="module")
def loaded(world, tmp_path_factory):
    return load_victim(world.settings(), bench.Store(tmp_path_factory.mktemp("results")), Callbacks([]))[0]


def nudged(weight):
    changed = weight.clone()
    changed.view(torch.int32)[-1, -1] ^= 1
    return changed


def test_two_models_share_a_name_only_if_they_are_equal(loaded):
    net = loaded.network.net
    up, gate = net.get_parameter(UP), net.get_parameter(GATE)
    changes = [{UP: nudged(up)}, {GATE: nudged(up)}, {UP: gate, GATE: up}]
    copies = [copy_with_weights(net, change) for change in [*changes, {}]]
    untie(copies[-1], nudged(net.lm_head.weight))
    names = [loaded.key_of(replace(loaded.predictor, net=each)) for each in copies]
    assert len({loaded.digest, *names}) == len(names) + 1
    assert loaded.key_of(replace(loaded.predictor, net=copy_with_weights(net, {UP: up.clone()}))) == loaded.digest
    assert loaded.with_weights(changes[0]).digest == names[0]


def test_files_that_load_as_other_weights_share_no_cached_result(loaded):
    net = copy_with_weights(loaded.network.net, {UP: nudged(loaded.network.net.get_parameter(UP))})
    other = LoadedVictim(loaded.setup, loaded.corpus, loaded.callbacks, Network(net, loaded.network.anatomy))
    found = [
        each.remember(ResultsCache.SCORES, each.digest, lambda n=n: n) for n, each in enumerate([loaded, other] * 2)
    ]
    assert (found, other.digest, other.intact) == ([0, 1, 0, 1], loaded.digest, True)
    net.get_parameter(UP).data = loaded.network.net.get_parameter(UP)
    assert not other.intact


def test_each_large_file_is_read_once_even_with_no_disk_cache(tmp_path, monkeypatch):
    tiny.network().save_pretrained(tmp_path / "model", max_shard_size="40KB")
    (tmp_path / "no-folder").touch()
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path / "no-folder"))
    monkeypatch.setattr(source, "_LARGE_FILE", 10_000)
    reads = Counter()
    monkeypatch.setattr(source, "file_digest", lambda path: reads.update([path.name]) or file_digest(path))
    model = source.find_model(str(tmp_path / "model"))
    files = {path.name: file_digest(path) for path in (tmp_path / "model").iterdir()}
    assert model.digest == digest(files, None)
    assert Key.of_checkpoint(model) == Key(bytes(32)).branch("checkpoint", files)
    large = [path.name for path in model.files if path.stat().st_size >= 10_000]
    assert len(large) > 1
    assert {reads[name] for name in large} == {1}


class PeakBytes(TorchDispatchMode):
    """Tracks the most memory that operators have allocated at once. Memory-mapped files are not part of it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not (func.is_view or func._schema.is_mutable):
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.live:
                    self.live[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.live.pop, id(storage))
                    self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_undoing_a_disguise_with_a_base_holds_only_a_release_and_a_replica_beside_the_victim(world, tmp_path):
    pair = offloading.pair(layers=8, hidden_size=256, intermediate_size=256, num_key_value_heads=4)
    for name, net in zip(("victim", "base"), pair, strict=True):
        net.bfloat16().save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    size = 2 * pair[0].num_parameters()
    small = {"limit": 1, "fidelity_tokens": 16, "query_length": 16, "query_tokens": 200, "flops": 1e11}
    files = {"model": tmp_path / "victim", "base": tmp_path / "base"}
    gc.disable()  # A GPU's memory must not wait for Python to look for cycles.
    try:
        with PeakBytes() as memory:
            options = {"dtype": "bfloat16", **files, **small}
            records = world.run("loro:rank=2", "mask-strip", tmp_path / "out", seeds=[1, 2], **options)
    finally:
        gc.enable()
    assert [(record.status, record.reason) for record in records] == [("ok", None)] * 2
    # Above 2 are the keys and the work on one matrix. A float32 replica, a scored copy with memory of its own, or the
    # first cell's release would each add 1.
    assert 2 < memory.peak / size < 3
