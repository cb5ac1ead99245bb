"""DD in float32 a layer at a time, and how many samples SOLID decides on."""

import weakref

import numpy as np
import pytest
import targets
import torch
import transformers as tf
from bench.defenses.partition.margin import margin_of

import bench
from bench import testing as tiny
from bench.models import float32_loss as wide_loss
from bench.models.codec import Codec
from bench.models.forward import examine
from bench.models.weights import LazyTensors, redraw


@pytest.mark.parametrize("family", ["llama", "gemma2", "opt"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_run_measures_the_stock_float32_loss(family, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(wide_loss, "HELD_VALUES", 0)  # So the samples go in several lots.
    tiny.network(family).to(dtype).save_pretrained(tmp_path)
    half, stock = (tf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=d) for d in (dtype, torch.float32))
    network, samples = examine(half.requires_grad_(False)), tiny.queries(40)
    redrawn = network.anatomy.layer_weights([1])
    for name in redrawn:
        stock.requires_grad_(False).get_parameter(name).copy_(redraw(network.anatomy, name, 5))
    expected = []
    for query in samples:
        labels = torch.tensor([[-100] * query.answer + list(query.ids[query.answer :])])
        expected.append(stock(torch.tensor([query.ids]), labels=labels).loss.item() * (len(query) - query.answer))
    assert targets.context(network).losses(samples, redrawn, 5) == pytest.approx(expected, rel=2e-6)
    assert {weight.dtype for weight in half.parameters()} == {dtype}


def test_one_redrawn_layer_is_held_at_a_time():
    network, alive, held = examine(tiny.network()), {}, []
    anatomy = network.anatomy

    def draw(name):
        value = redraw(anatomy, name, 0)
        alive[name] = weakref.ref(value.untyped_storage())
        held.append({anatomy.block(other) for other, storage in alive.items() if storage() is not None} - {-1, 3})
        return value

    wide_loss.answer_losses(network, tiny.queries(4), LazyTensors(anatomy.shapes, draw), lambda *_: None)
    assert {frozenset(layers) for layers in held} == {frozenset(), *(frozenset([layer]) for layer in range(3))}


def test_the_error_is_that_of_resampling_whole_samples():
    random = np.random.default_rng(0)
    tokens = random.integers(1, 60, 400)
    sums = tokens * random.normal(0.1, 1, 400)
    picks = random.integers(0, 400, (4000, 400))
    assert margin_of(sums, tokens).error == pytest.approx((sums[picks].sum(1) / tokens[picks].sum(1)).std(), rel=0.05)
    assert margin_of(np.array([9.0, 0]), np.array([3, 0])) == (3, None, False)


class Pool:
    def __init__(self, size):
        self.queries = [bench.Query((1, 3 + number // 200, 3 + number % 200), answer=2) for number in range(size)]

    def samples(self, count):
        return self.queries[:count]


@pytest.mark.parametrize(
    ("gap", "size", "layers", "samples", "clear"),
    [
        (lambda n: 2 + (-1) ** n, 2000, 1, 16, True),
        (lambda n: (-0.1 if n < 16 else 0.4) + (-1) ** n, 2000, 1, 128, True),
        (lambda n: (0.1 if n < 16 else -0.4) + (-1) ** n, 2000, 2, 128, True),
        (lambda n: 0.01 + (-1) ** n, 2000, 1, 1500, False),
        (lambda n: 0.01 + (-1) ** n, 40, 1, 40, False),
    ],
)
def test_samples_double_until_the_side_is_clear_and_none_runs_twice(gap, size, layers, samples, clear, monkeypatch):
    network, pool, ran = examine(tiny.network()), Pool(size), []
    numbers = {query: number for number, query in enumerate(pool.queries)}

    def losses(_, queries, changed, advance):
        ran.extend((len(changed), query) for query in queries)
        first_layer = len(changed) == 9  # Any more layers are as hard as all. Samples differ far more than sets do.
        return [20 * (numbers[q] % 5) + 10 + (gap(numbers[q]) if first_layer else 0) for q in queries]

    monkeypatch.setattr("bench.api.victim.answer_losses", losses)
    context = bench.Context(network, pool, torch.Generator(), lambda key, compute: compute(), lambda *_: None)
    solid = targets.plugin("solid:samples=16,epsilon=0,seeds=[1]")
    deployment = solid.protect(bench.Victim(network, Codec(tiny.tokenizer())), context)
    first = deployment.notes["search"][0]
    assert (len(deployment.secured), first["samples"], first["clear"]) == (9 * layers, samples, clear)
    assert first["margin"] == pytest.approx(np.mean([gap(number) for number in range(samples)]))
    assert len(ran) == len(set(ran))
