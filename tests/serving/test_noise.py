"""A transform's noise on queries: what keys it, and that both forms of a transform are served rightly."""

import pytest
import targets
import torch
from bench.defenses.partition.sap_dp import LaplaceNoise
from comparing import close
from scipy import stats

import bench
from bench import testing as tiny
from bench.models.inference.transforms import by_position
from bench.serving.keys import Key

QUERIES = tiny.queries(5)
BATCH = bench.Batch([*QUERIES, QUERIES[0]])
LOGITS = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))


class Gaussian(bench.Transform):
    def batched(self, logits, positions):
        return logits + positions.randn(logits.shape[1])


class RowGaussian(bench.Transform):
    def __call__(self, logits, generator):
        return logits + torch.randn(logits.shape, generator=generator, device=logits.device)


def target_with(transform):
    def protect(victim):
        anatomy = victim.anatomy
        return bench.Deployment(anatomy.layer_weights([0]), enclosed=anatomy.head_weights, transform=transform)

    return targets.target(protect, tiny.network(layers=1))


def serve(transform, logits=LOGITS, **fields):
    return bench.Predictor(None, None, transform, **fields).serve(logits.clone(), range(len(logits)))


@pytest.mark.parametrize("transform", [Gaussian(), RowGaussian()])
def test_no_split_of_a_batch_or_order_of_reads_changes_the_noise(transform):
    def twice(tokens):
        target = target_with(transform)
        asked = [[target.logits(piece), target.observe(piece)[-1].left] for piece in BATCH.split(tokens)]
        read = [[torch.cat(list(answer.chunks(tokens))) for answer in both[::-1]] for both in asked[::-1]]
        return torch.cat([torch.stack(both) for both in read[::-1]], dim=1)

    torch.testing.assert_close(twice(7), twice(10_000), atol=1e-4, rtol=0)


def test_asking_again_draws_fresh_noise_in_a_batch_a_round_and_the_next():
    target, batch = target_with(Gaussian()), bench.Batch([QUERIES[0]] * 2)
    answers = [target.logits(batch), target.logits(batch)]
    target._oracle.end_round()
    answers.append(target.logits(batch))
    noise = torch.cat([answer.read() - targets.logits(tiny.network(layers=1), batch) for answer in answers])
    assert (torch.corrcoef(noise) - torch.eye(len(noise))).abs().max() < 0.5
    assert stats.kstest(noise.flatten(), "norm").pvalue > 1e-6
    assert torch.equal(answers[0].read(), answers[0].read())


def test_the_rounds_number_restores_the_noise():
    first, second = target_with(Gaussian()), target_with(Gaussian())
    first.logits(BATCH)
    first._oracle.end_round()
    second.logits(bench.Batch(QUERIES[1:]))
    second._oracle.asked = first._oracle.asked
    assert torch.equal(first.logits(BATCH).read(), second.logits(BATCH).read())


def test_a_pass_is_one_call(monkeypatch):
    calls, real = [], Gaussian.batched
    monkeypatch.setattr(Gaussian, "batched", lambda *given: calls.append(len(given[1])) or real(*given))
    target = target_with(Gaussian())
    target.logits(BATCH).read()
    target.likelihoods([bench.Request([1, n], list(range(3, 23))) for n in range(5)])
    target.generate([QUERIES[0]] * 9, 1)
    assert calls == [BATCH.tokens, 100, 9]


def test_generation_is_fresh_each_time_and_the_same_in_any_split():
    whole, split, prompts = target_with(Gaussian()), target_with(Gaussian()), [*QUERIES[:2]] * 2
    written = whole.generate(prompts, 6, 0.5)
    assert written == split.generate(prompts[:1], 6, 0.5) + split.generate(prompts[1:], 6, 0.5)
    assert len({*whole.generate(prompts, 6), *whole.generate(prompts, 6)}) == 8


def test_the_noise_follows_from_the_secret_key_and_the_stream():
    ours, theirs = Key(bytes(32)), Key(bytes(31) + b"1")
    fields = [{}, {"noise_key": ours}, {"noise_key": theirs}, {"noise_key": ours, "stream": 1}]
    assert len({float(serve(Gaussian(), **each)[0, 0]) for each in fields}) == 4


def test_each_draw_of_a_call_is_new():
    class Difference(bench.Transform):
        def batched(self, logits, positions):
            return positions.rand(40) - positions.rand(40)

    assert serve(Difference()).all()


def test_a_transform_that_makes_sense_only_on_one_row_gets_one():
    class Peak(bench.Transform):
        def __call__(self, logits, generator):
            logits[int(logits.argmin())] = logits.max()
            return logits

    wanted = LOGITS.scatter(1, LOGITS.argmin(1, keepdim=True), LOGITS.amax(1, keepdim=True))
    assert torch.equal(serve(Peak()), wanted)


def test_a_subclass_may_override_either_form():
    class Doubled(LaplaceNoise):
        def __call__(self, logits, generator):
            return 2 * super().__call__(logits, generator)

    class Silent(RowGaussian):
        def batched(self, logits, positions):
            return logits

    assert torch.equal(serve(Doubled(scale=0.5)), 2 * serve(by_position(LaplaceNoise(scale=0.5))))
    assert torch.equal(serve(Silent()), LOGITS)
    assert torch.equal(serve(by_position(Silent())), LOGITS)


def test_a_transform_that_changes_the_shape_or_defines_nothing_is_told_so():
    class Narrow(bench.Transform):
        def batched(self, logits, positions):
            return logits[:, :5]

    with pytest.raises(ValueError, match=r"Narrow.batched returned the shape \[6, 5\]"):
        serve(Narrow())
    with pytest.raises(NotImplementedError, match="must define batched"):
        serve(bench.Transform())


def test_sap_dp_has_one_id_and_the_same_figures_at_any_pass_tokens(world, tmp_path):
    attack = "ft-all:batch=4,epochs=1"
    small = {"limit": 4, "fidelity_tokens": 32, "query_length": 32, "query_tokens": 1000}
    short, long = (world.run("sap-dp", attack, tmp_path / str(n), pass_tokens=n, **small)[0] for n in (32, 4096))
    assert (short.status, short.id) == ("ok", long.id)
    assert len(short.curve) > 1
    assert [point.loss for point in short.curve] == pytest.approx([point.loss for point in long.curve], rel=1e-4)
    assert short.metrics == close(long.metrics, 1e-3)
