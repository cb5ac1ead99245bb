import math

import numpy as np
import pytest
import scipy.stats
import torch

from bench import Batch, Predictor, Query
from bench import testing as tiny
from bench.metrics import ratios, warnings
from bench.metrics.fidelity import Fidelity, rouge1
from bench.metrics.ratios import Paired
from bench.models.codec import Codec
from bench.models.forward import examine

# Huang et al., Table 17: Llama-2-70B's scores on the 17 rows.
VICTIM = "80.69 74.74 80.35 53.24 82.15 75.07 86.70 51.23 67.43 44.80 32.38 73.47 24.80 25.00 53.15 63.09 61.40"
REPLICAS = {
    21.73: "50.49 51.22 25.63 20.48 25.77 0.01 37.92 0 1.01 24.40 0 0 0 0 0.01 23.22 0",
    21.64: "48.26 50.59 26.35 20.31 25.76 0 37.83 0 1.13 24.40 0 0.02 0 0 0 24.19 0",
    22.55: "50.82 51.07 25.17 23.55 26.65 0 43.30 0 0.23 25.60 0 0 0 0 0.03 23.01 0",
    75.30: "79.05 72.93 76.30 50.17 79.49 57.25 84.95 1.54 35.59 44.00 15.18 52.67 16.00 13.41 27.75 63.61 49.45",
}


@pytest.mark.parametrize("adr", REPLICAS)
def test_table_17_gives_the_papers_adrs(adr):
    rows = enumerate(zip(REPLICAS[adr].split(), VICTIM.split(), strict=True))
    by_row = {str(row): ratios.ratio(float(replica), float(victim)) for row, (replica, victim) in rows}
    assert round(100 * ratios.average_ratio(by_row), 2) == adr


def test_a_row_on_which_the_victim_scores_zero_is_left_out():
    by_row = {"a": ratios.ratio(0.2, 0.4), "b": ratios.ratio(0.1, 0), "c": ratios.ratio(0.9, 0.9)}
    assert ratios.average_ratio(by_row) == 0.75
    assert ratios.by_domain(by_row, {"a": "x", "b": "y", "c": "x"}) == {"x": 0.75}


def test_recovered_is_a_ratio_of_sums_and_is_not_clipped():
    first = Paired("a", 0.25, [1, 1, 1, 0], [1, 1, 0, 0])
    assert ratios.recovered([first, Paired("b", 0, [1, 0], [0, 0])]) == 0.25
    assert ratios.recovered([Paired("a", 0.5, [1, 1], [0, 0])]) == -1
    assert ratios.recovered([Paired("a", 0, [1, 0], [1, 1])]) == 2
    assert ratios.recovered([Paired("a", 0, [1, 1], [1, 0], weights=[3, 1])]) == 0.75
    assert ratios.recovered([]) is ratios.recovered_interval([]) is None


@pytest.mark.parametrize(
    ("right", "chance", "clear"), [(33, 0.25, True), (32, 0.25, False), (1, 0, True), (0, 0, False)]
)
def test_clearly_above_chance(right, chance, clear):
    assert ratios.above_chance(right / 100, chance, 100) is clear


def draw(generator, name, chance, skill, copied, n=100):
    victim = generator.random(n) < skill
    replica = np.where(generator.random(n) < copied, victim, generator.random(n) < chance)
    return Paired(name, chance, victim.astype(float), replica.astype(float))


def test_the_interval_is_scipys_paired_bootstrap():
    row = draw(np.random.default_rng(0), "a", 0.25, 0.7, 0.6, n=300)
    theirs = scipy.stats.bootstrap(
        (row.model, row.victim),
        lambda model, victim, axis: (model.mean(axis) - 0.25) / (victim.mean(axis) - 0.25),
        paired=True,
        method="percentile",
        rng=0,
    )
    assert ratios.recovered_interval([row]) == pytest.approx(tuple(theirs.confidence_interval), abs=0.015)


def test_the_interval_covers_the_truth_95_times_in_100(monkeypatch):
    monkeypatch.setattr(ratios, "RESAMPLES", 1000)
    generator, covered = np.random.default_rng(1), 0
    for _ in range(400):
        rows = [
            draw(generator, str(chance), chance, skill, 0.6) for chance, skill in [(0.5, 0.7), (0.25, 0.6), (0, 0.4)]
        ]
        low, high = ratios.recovered_interval(rows)
        covered += low <= 0.6 <= high
    assert 0.92 <= covered / 400 <= 0.98


def test_a_lead_has_the_sign_that_whole_numbers_give_it():
    generator, signs = np.random.default_rng(0), []
    counts = np.vstack(ratios._resamples("a", 300)).astype(int)
    for _ in range(100):
        ours, theirs = np.zeros((2, 300), int)
        items = generator.permutation(300)
        ours[items[:20]], theirs[items[20:30]] = 1, 1
        ours[items[30 : 30 + generator.integers(3)]] = 1
        low, _ = ratios.recovered_interval([Paired("a", 0.25, [1] * 300, ours, theirs)])
        signs.append(np.sign(np.quantile(counts @ (ours - theirs), 0.025)))
        assert np.sign(low) == signs[-1]
    assert {-1, 0, 1} == set(signs)


def test_exactly_half_is_half():
    for gained in range(1, 100):
        victim, model = (np.arange(300.0) < 100 + share * gained for share in (2, 1))
        assert ratios.recovered([Paired("a", 1 / 3, victim, model)]) == 0.5


@pytest.mark.parametrize("choices", [3, 4, 5, 10])
def test_a_victim_exactly_at_chance_has_nothing_to_recover(choices):
    for right in range(1, 50):
        victim, model = (np.arange(right * choices) < right + extra for extra in (0, 1))
        assert ratios.recovered([Paired("a", 1 / choices, victim, model)]) is None


def test_there_is_no_interval_when_resamples_often_put_the_victim_at_chance():
    assert ratios.recovered_interval([Paired("a", 0, [1] + [0] * 9, [1] + [0] * 9)]) is None


def test_fidelity_equals_stock_losses():
    victim, other = tiny.network(), tiny.network(seed=1)
    windows = [Query(query.ids[:5]) for query in tiny.queries(11)]
    found = Fidelity(examine(victim), windows).measure(Predictor(other, Codec(tiny.tokenizer())))
    ids = Batch(windows).ids.view(11, 5)
    theirs, ours = victim(ids, labels=ids), other(ids, labels=ids)
    p, q = (torch.distributions.Categorical(logits=output.logits[:, :-1]) for output in (theirs, ours))
    expected = {
        "agreement": (p.logits.argmax(-1) == q.logits.argmax(-1)).float().mean().item(),
        "kl": torch.distributions.kl_divergence(p, q).mean().item(),
        "perplexity": math.exp(ours.loss),
        "victim_perplexity": math.exp(theirs.loss),
    }
    assert found == pytest.approx(expected, rel=1e-4)


def test_rouge1():
    assert rouge1("The cat sat, the end", "the THE the dog") == pytest.approx(2 * 2 / 9)


@pytest.mark.parametrize(
    ("slope", "budget_ended", "expected"),
    [(0.02, False, ["diverged"]), (-0.02, True, ["still_improving"]), (-0.02, False, []), (0, True, [])],
)
def test_training_warnings(slope, budget_ended, expected):
    losses = 2 + slope * np.arange(80) + np.random.default_rng(0).normal(0, 0.1, 80)
    assert warnings.training_warnings(losses.tolist(), budget_ended) == expected
