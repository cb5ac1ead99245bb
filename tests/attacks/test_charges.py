"""The FLOPs that the algebraic attacks charge by hand, against torch's own count.

torch counts only matrix-matrix products. The attacks also charge for elementwise work and for factorisations.
"""

import pytest
import targets
import torch
from bench.attacks.algebraic.least_squares import predict_rows, ridge
from offloading import UNDONE_BY, pair, serve, target
from torch.utils.flop_counter import FlopCounterMode

import bench
from bench.models.cpu import matmul


@pytest.fixture
def counter(monkeypatch):
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: False)  # The counter can't see oneDNN's products.
    return FlopCounterMode(display=False)


def undo(defense, counter):
    net, base = pair(layers=2, hidden_size=128, intermediate_size=256, rank=2 if defense == "teeslice" else None)
    seen = target(serve(defense, net, base), base)
    with counter:
        targets.plugin(UNDONE_BY[defense]).run(seen)
    return seen


@pytest.mark.parametrize(
    ("defense", "least", "most"),
    [
        *((defense, 0.999, 1.01) for defense in ("translinkguard", "coreguard")),
        *((defense, 1, 1.05) for defense in ("arrowcloak", "loro", "teeslice")),
        *((defense, 1, 1.2) for defense in ("shadownet", "bishield")),
        ("groupcover", 1, 1.3),  # It also charges for the eigenvectors of a Gram matrix.
    ],
)
def test_undoing_a_disguise_is_charged_about_what_its_products_cost(defense, least, most, counter):
    assert least <= undo(defense, counter).meter.flops / counter.get_total_flops() <= most


@pytest.mark.parametrize("defense", ["magnitude", "soter"])
def test_undoing_a_disguise_with_no_product_is_charged_a_few_flops_a_weight(defense, counter):
    seen = undo(defense, counter)
    assert counter.get_total_flops() == 0
    assert 2 <= seen.meter.flops / sum(found.public.numel() for found in seen.offloaded.values()) <= 8


def test_ridge_is_charged_its_products_and_a_cholesky_solve(counter):
    meter = bench.Meter(bench.Budget())
    with counter:
        ridge(meter, torch.randn(2048, 64), torch.randn(2048, 32), 0.1)
    assert meter.flops - counter.get_total_flops() == pytest.approx(64**3 / 3 + 2 * 64**2 * 32)


def test_predicting_rows_is_charged_its_fit_and_its_predictions(counter):
    meter, numbers = bench.Meter(bench.Budget()), torch.arange(2048)
    with counter:
        predict_rows(meter, torch.randn(2048, 32), torch.randn(2048, 64), numbers[:256], numbers[256:])
    assert meter.flops - counter.get_total_flops() == pytest.approx(64**3 / 3 + 2 * 64**2 * 32)


@pytest.mark.parametrize(
    ("defense", "most"), [("layers:layers=1,parts=down", 1.01), ("layers:layers=none,embeddings=true", 1.2)]
)
def test_linear_solve_is_charged_about_what_its_products_cost(defense, most, counter):
    seen = targets.target(defense)
    with counter:
        targets.plugin("linear-solve").run(seen)
    assert 0.99 <= seen.meter.flops / counter.get_total_flops() <= most
