"""What a GPU's policy chooses, run on the CPU: variable-length attention, compiling, passes and checkpoints."""

import logging
import threading
from dataclasses import replace

import flash_attention
import pytest
import targets
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import bench
from bench import testing as tiny
from bench.common.tensor_files import read_tensors
from bench.models import compiling, varlen
from bench.models.forward import Network, examine
from bench.training import checkpoint_store, pass_size

BATCH = bench.Batch(bench.Query(tuple(range(start, start + n))) for start, n in [(5, 30), (50, 1), (70, 9), (90, 21)])


@pytest.fixture
def gpu(monkeypatch):
    targets.set_policy(monkeypatch, accelerator=True, pass_tokens=2**15)
    varlen.kernel_is_right.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        flash_attention.register(library)
        yield
    varlen.kernel_is_right.cache_clear()


def trained(attack, defense="solid:epsilon=1", net=None, **options):
    log = targets.Log()
    target = targets.target(defense, net, log=log, **{"count": 12, **options})
    return targets.plugin(attack).run(target), [step.loss for step in log.steps], target


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "gpt_neox", "gemma2"])
def test_one_packed_row_gives_the_logits_and_gradients_of_each_query_alone(family, gpu):
    """Mistral's window is shorter than two of the queries. Gemma 2 caps its attention, which the kernel can't."""
    net = tiny.network(family, **({} if family == "gpt2" else {"initializer_range": 0.2}))
    network, embeddings = examine(net), net.get_input_embeddings().weight.requires_grad_()
    flash_attention.CALLS.clear()
    network.activation_checkpointing = True
    with torch.autocast("cpu", torch.bfloat16):
        ours = network.run(network.anatomy.whole, BATCH).float()
    found = [(out, *torch.autograd.grad(out.square().sum(), embeddings)) for out in (ours, targets.logits(net, BATCH))]
    assert all((one - other).norm() < 0.04 * other.norm() for one, other in zip(*found, strict=True))
    assert [[0, 30, 31, 40, 61]] * (0 if family == "gemma2" else 2 * 3) == flash_attention.CALLS


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_kernel_that_is_missing_or_wrong_is_not_used(fault, gpu, monkeypatch, caplog):
    def faulty(query, key, value, offsets, scale, left, real=flash_attention._attention):
        if fault == "missing":
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        return real(query, key, value, offsets, scale, left and left + 1)

    monkeypatch.setattr(flash_attention, "_attention", faulty)
    caplog.set_level(logging.INFO, "bench")
    network = examine(net := tiny.network().bfloat16())
    assert not network.anatomy.varlen
    assert ("Ampere" if fault == "missing" else "differ from the CPU's") in caplog.text
    ours, theirs = network.run(network.anatomy.whole, BATCH), targets.logits(net, BATCH)
    assert (ours - theirs).norm() < 0.04 * theirs.norm()


def test_no_pass_may_use_cudnns_attention_and_the_callers_setting_is_kept():
    net, seen = tiny.network(), []
    net.model.layers[1].self_attn.register_forward_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    trained("ft-all:batch=6,epochs=1", "darknetz", net)
    assert set(seen) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def compile_with(monkeypatch, gpu):
    def use(backend):
        targets.set_policy(monkeypatch, compile_from_seconds=0, compile_backend=backend)
        return backend

    yield use
    torch.compiler.reset()
    compiling._compiled.cache_clear()


def test_one_compiled_layer_serves_every_layer_and_shape_and_gives_the_eager_losses(compile_with, caplog):
    def losses():
        return trained("ft-all:batch=3,epochs=1,lr=1e-3", net=tiny.network().bfloat16(), autocast=True)[1]

    eager, counter = losses(), compile_with(CompileCounterWithBackend("eager"))
    assert losses() == pytest.approx(eager, rel=1e-3)
    assert counter.frame_count == 3  # The served model's layer, the replica's layer and the loss.
    assert "failed" not in caplog.text
    # A Python float would be passed as a scalar tensor on the host, and be read back inside the graph.
    assert not [node for graph in counter.graphs for node in graph.graph.nodes if node.target == "item"]


@pytest.mark.parametrize("fails", ["forward", "backward"])
def test_training_goes_on_uncompiled_if_the_compiler_fails(fails, compile_with, monkeypatch, caplog):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    def broken(function, _):
        def run(*arguments):
            output = no_compiler() if fails == "forward" else function(*arguments)
            if output.requires_grad:
                output.register_hook(no_compiler)
            return output

        return run

    _, eager, usual = trained("ft-all:batch=6,epochs=1")
    compile_with("inductor")
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "_compiled", broken)
        _, losses, target = trained("ft-all:batch=6,epochs=1")
    assert (losses, target.meter.flops) == (pytest.approx(eager, rel=1e-5), usual.meter.flops)
    assert caplog.text.count("Failed to find C compiler") == 1


def test_only_a_stage_that_is_long_enough_is_compiled(gpu, monkeypatch):
    """Each step takes one second of a made-up clock."""
    ticks, compiled = iter(range(10**6)), []
    monkeypatch.setattr("bench.training.gradients.monotonic", lambda: next(ticks))
    monkeypatch.setattr(compiling, "_compiled", lambda function, _: compiled.append(1) or function)
    targets.set_policy(monkeypatch, compile_from_seconds=10)
    for epochs, wanted in [(4, False), (6, True)]:
        trained(f"sem:batch=1,epochs={epochs}", count=3)
        assert bool(compiled) == wanted


def passes_of(monkeypatch, free, most=10**9):
    """The tokens of each pass of `sem`, and whether it was checkpointed, on a card that runs out above `most`."""
    passes = []

    def through(self, part, batch, *others, real=Network._through):
        if torch.is_grad_enabled():
            if batch.tokens > most and not self.activation_checkpointing:
                raise torch.OutOfMemoryError
            passes.append((batch.tokens, self.activation_checkpointing))
        return real(self, part, batch, *others)

    with monkeypatch.context() as patch:
        targets.set_policy(patch, logits_at_once=0)
        patch.setattr(pass_size, "FEWEST_TOKENS", 64)
        patch.setattr(Network, "_through", through)
        patch.setattr(pass_size, "free_memory", lambda _: free)
        _, losses, _ = trained("sem:batch=12,epochs=1", count=24, pass_tokens=None)
    return passes, losses


def test_passes_follow_the_free_memory_and_shrink_when_it_runs_out(gpu, monkeypatch):
    whole, losses = passes_of(monkeypatch, 1e9)
    assert len(whole) == 2
    small, found = passes_of(monkeypatch, 1.2e6)
    assert len(small) > 2
    assert small[-1] == whole[-1]  # The first pass was seen to keep less memory than was estimated.
    assert found == pytest.approx(losses, rel=1e-5)
    (first, *later), found = passes_of(monkeypatch, 1e9, most=whole[0][0] - 1)
    assert first == (whole[0][0], True)
    assert len(later) > 1
    assert not any(checkpointed for _, checkpointed in later)
    assert found == pytest.approx(losses, rel=1e-5)


def test_later_epochs_read_answers_from_the_devices_memory(gpu, monkeypatch):
    targets.set_policy(monkeypatch, recent_answer_bytes=0)
    net, served = tiny.network(), []
    net.model.layers[0].register_forward_hook(lambda *_: served.append(not torch.is_grad_enabled()))
    target = targets.target("solid:epsilon=1", net, count=12)
    served.clear()
    targets.plugin("sem:batch=2,epochs=3").run(target)
    assert (served.count(True), served.count(False)) == (6, 18)


def test_a_step_that_runs_out_of_memory_first_frees_the_answers_of_earlier_steps(gpu, monkeypatch):
    """The card is full as soon as it holds three answers, with or without activation checkpointing."""
    _, usual, _ = trained("sem:batch=1,epochs=1", count=4)
    target = targets.target("solid:epsilon=1", count=4, log=(log := targets.Log()))

    def through(self, *arguments, real=Network._through):
        if torch.is_grad_enabled() and len(target._oracle.cache._recent) > 2:
            raise torch.OutOfMemoryError
        return real(self, *arguments)

    monkeypatch.setattr(Network, "_through", through)
    targets.plugin("sem:batch=1,epochs=1").run(target)
    assert [step.loss for step in log.steps] == pytest.approx(usual, rel=1e-5)


def test_a_checkpoint_is_written_in_the_background_as_it_was_when_it_was_taken(gpu, tmp_path, monkeypatch):
    store, go, weight, steps = checkpoint_store.CheckpointStore(tmp_path), threading.Event(), torch.zeros(3), [1]

    def slow(*arguments, real=checkpoint_store.write_tensors):
        assert go.wait(30)
        real(*arguments)

    monkeypatch.setattr(checkpoint_store, "write_tensors", slow)
    store.write({"weight": weight, "steps": steps}, weight.device)
    weight += 1
    steps.append(2)
    assert store.busy
    go.set()
    store.wait()
    (saved,) = map(read_tensors, tmp_path.iterdir())
    assert (saved["weight"].tolist(), saved["steps"]) == ([0, 0, 0], [1])


@pytest.mark.parametrize("cap", [{"flops": 1e8}, {"query_tokens": 300}])
def test_the_size_of_a_pass_changes_neither_the_losses_nor_what_is_spent(cap):
    """The budget ends in the middle of a step."""
    (_, losses, one), (_, found, other) = (
        trained("ft-all:batch=4,epochs=1", "sap-dp", count=64, pass_tokens=size, **cap) for size in (1024, 30)
    )
    assert found == pytest.approx(losses, rel=1e-4)
    assert (one.meter.flops, one.meter.query_tokens) == (other.meter.flops, other.meter.query_tokens)


def test_a_stage_that_is_not_splittable_sees_whole_batches():
    target, seen = targets.target("darknetz", count=8, pass_tokens=30), []
    replica, batches = target.replica(), bench.Batch.group(target.queries, 4)
    stage = bench.Stage("s", batches, seen.append, lambda b, _: replica.logits(b)[:, 0], target.secured, bench.adamw(0))
    bench.train(target, replica, replace(stage, splittable=False))
    assert seen == batches
