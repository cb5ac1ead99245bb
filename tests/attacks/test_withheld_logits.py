"""Every standard attack runs against a defense that shows only its top logits."""

import math

import pytest
import torch

import bench
from bench import testing as tiny
from bench.metrics.audit import audit
from bench.records.tracks import BASE, PRIVATE


class KeepLargest(bench.Transform):
    def __call__(self, logits, generator):
        return logits.masked_fill(logits < logits.topk(2).values[-1], -torch.inf)


class TopTwo(bench.Defense):
    """Secure the layers from `first` on, run the head inside, and show two logits."""

    name = "top-two"
    first: int = 0

    def protect(self, victim, context):
        anatomy = victim.anatomy
        layers = anatomy.layer_weights(range(self.first, anatomy.num_layers))
        secured = layers if self.first else list(anatomy.shapes)
        return bench.Deployment(secured, enclosed=anatomy.head_weights, transform=KeepLargest())


@pytest.mark.parametrize(("track", "first"), [(PRIVATE, 0), (PRIVATE, 1), (BASE, 1)])
def test_no_cell_fails_on_logits_of_minus_infinity(track, first, world, tmp_path):
    base = tiny.save(tmp_path / "base") if track is BASE else None
    records = world.run(TopTwo(first=first), track.attacks, tmp_path / "out", base=base, limit=16, flops=6e8)
    assert [(record.attack.name, record.reason) for record in records if record.status == "failed"] == []
    trained = [record for record in records if record.cost.steps]
    assert len(trained) >= 2
    assert all(1 < record.price["kl"] < math.inf and not audit(record) for record in trained)
    (row,) = bench.leaderboard(records).boards[0].rows
    assert row.verdict == "broken" or row.rank is None
