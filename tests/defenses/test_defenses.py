import math
from statistics import fmean

import pytest
import targets
import torch

from bench import testing as tiny
from bench.models.forward import examine
from bench.models.weights import redraw
from bench.serving.price import price_of


@pytest.mark.parametrize(("layers", "first"), [(32, 6), (12, 6), (11, 2), (6, 1), (2, 1)])
def test_sap_dp_leaves_the_bottom_open(layers, first):
    assert targets.serve("sap-dp", tiny.network(layers=layers)).secured_layers == list(range(first, layers))


def test_secured_parameters_count_a_tied_weight_once():
    net = tiny.network()
    assert targets.serve("fully-secured", net).secured_parameters == net.num_parameters()
    assert targets.serve("darknetz", net).secured_parameters == sum(w.numel() for w in net.model.layers[2].parameters())


def stock_difficulty(prefix):
    """transformers' own loss on answer tokens, with the weights under `prefix` redrawn."""
    losses = []
    for seed in (20, 42, 1234):
        net = tiny.network()
        anatomy = examine(net).anatomy
        for name, weight in net.named_parameters():
            if name.startswith(prefix):
                weight.copy_(redraw(anatomy, name, seed))
        total = count = 0
        for query in tiny.Data().samples(8):
            labels = torch.tensor([[-100] * query.answer + list(query.ids[query.answer :])])
            total += net(torch.tensor([query.ids]), labels=labels).loss.item() * (len(query) - query.answer)
            count += len(query) - query.answer
        losses.append(total / count)
    return fmean(losses)


def test_solids_difficulty_is_the_stock_loss_on_answers():
    notes = targets.serve("solid").deployment.notes
    assert notes["dd_all"] == pytest.approx(stock_difficulty(""), rel=1e-5)
    assert notes["dd_all"] == pytest.approx(math.log(tiny.VOCAB), rel=0.05)
    assert notes["dd_prefixes"][0] == pytest.approx(stock_difficulty("model.layers.0."), rel=1e-5)


@pytest.mark.parametrize(("epsilon", "chosen"), [(0.5, 1), (0.1, 2), (0.05, 3), (0.0, 4)])
def test_solid_stops_at_the_first_prefix_that_passes(epsilon, chosen, monkeypatch):
    by_weights = {9: 5.0, 18: 9.2, 27: 9.6, 36: 9.0}  # Nine weights a layer. DD(all) is 10.

    def losses(self, samples, redrawn, *_):
        return [by_weights.get(len(redrawn), 10.0) * sample.answer_tokens for sample in samples]

    monkeypatch.setattr("bench.Context.losses", losses)
    served = targets.serve(f"solid:epsilon={epsilon}", tiny.network(layers=4))
    assert served.secured_layers == list(range(chosen))
    assert len(served.deployment.notes["dd_prefixes"]) == chosen


def test_scara_is_solid():
    assert targets.plugin("scara") == targets.plugin("solid")


def test_only_what_trusted_hardware_holds_counts_as_its_load():
    last, taylor = targets.serve("darknetz"), targets.serve("taylormlp")
    layer, head = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64, 32 * tiny.VOCAB
    assert price_of(last, torch.float32)["secured_megabytes"] == 4 * last.secured_parameters / 1e6
    assert price_of(last, torch.float32)["secured_flops_share"] == layer / (3 * layer + head)
    assert list(price_of(taylor, torch.float32).values()) == [3 * 32 * 32, 0, 0, 0, 0, 0]
