import copy

import pytest
import targets
import torch
from torch import nn

import bench
from bench import Batch
from bench import testing as tiny
from bench.models.codec import Codec
from bench.models.cpu import matmul
from bench.models.forward import examine
from bench.models.inference.likelihood import Request, likelihoods
from bench.models.inference.predictor import Predictor


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN here.")
@pytest.mark.parametrize("family", ["llama", "phi"])
def test_onednns_products_give_autograds_gradients(family, monkeypatch):
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 0)
    stock, batch, calls = tiny.network(family).requires_grad_(), Batch(tiny.queries(8)), []
    real = matmul._times_transposed
    monkeypatch.setattr(matmul, "_times_transposed", lambda *operands: calls.append(1) or real(*operands))
    network = examine(tiny.network(family).requires_grad_())
    targets.logits(network.net, Batch([bench.Query((5,) * 100)]))
    assert not calls  # A plain call keeps PyTorch's own.
    for logits in (targets.logits(stock, batch), network.run(network.anatomy.whole, batch)):
        logits.logsumexp(-1).mean().backward()
    assert calls
    torch.testing.assert_close(*([weight.grad for weight in net.parameters()] for net in (network.net, stock)))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN here.")
def test_scoring_by_onednn_gives_a_stock_models_log_probabilities(monkeypatch):
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(matmul, "SMALLEST_WEIGHT", 0)
    predictor, calls = Predictor(examine(tiny.network("llama")).net, Codec(tiny.tokenizer())), []
    real, ids = matmul._times_transposed, list(range(3, 103))
    monkeypatch.setattr(matmul, "_times_transposed", lambda *operands: calls.append(1) or real(*operands))
    (found,) = likelihoods(predictor, [Request(ids[:90], ids[90:])])
    stock = tiny.network("llama")(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert calls
    assert found.logprob == pytest.approx(stock[range(89, 99), ids[90:]].sum().item(), abs=1e-4)


def test_matmul_keeps_the_gradient_and_the_dtype_of_its_operands(monkeypatch):
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: True)
    left, right = torch.ones(256, 300, requires_grad=True), torch.ones(300, 400)
    bench.matmul(left, right).sum().backward()
    assert left.grad.unique().tolist() == [400]
    assert bench.matmul(left.detach().double(), right.double()).dtype == torch.float64


@pytest.fixture
def no_16_bit_kernels(monkeypatch):
    monkeypatch.setattr(matmul, "lacks_kernels", lambda dtype: dtype.itemsize == 2)
    monkeypatch.setattr(matmul, "WIDENED_AT_ONCE", 2**15)


def test_a_bare_matrix_is_widened_too(no_16_bit_kernels):
    torch.manual_seed(0)
    inputs, weight = torch.randn(2, 40, 256).bfloat16().requires_grad_(), torch.randn(300, 256).bfloat16()
    found = matmul.linear(inputs, weight)
    assert "Float32Product" in found.grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(found, (inputs.double() @ weight.double().T).bfloat16())


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_widened_products_are_the_exact_ones_rounded_once(dtype, bias, no_16_bit_kernels):
    torch.manual_seed(0)
    layer = nn.Linear(256, 300, bias=bias, dtype=dtype)
    exact = copy.deepcopy(layer).double()
    matmul.use_fast_linears(layer)
    inputs, upstream = torch.randn(2, 40, 256).to(dtype), torch.randn(2, 40, 300).to(dtype)

    def values(module):
        given = inputs.to(module.weight.dtype, copy=True).requires_grad_()
        output = module(given)
        return [output, *torch.autograd.grad(output, [given, *module.parameters()], upstream.to(given.dtype))]

    for found, wanted in zip(values(layer), values(exact), strict=True):
        assert found.dtype == dtype
        assert (found == wanted.to(dtype)).float().mean() > 0.99
        torch.testing.assert_close(found, wanted.to(dtype))


def test_widened_products_run_in_float32_and_keep_no_copy_for_the_gradient(no_16_bit_kernels, monkeypatch):
    layer, kept, multiplied, real = nn.Linear(256, 300, dtype=torch.bfloat16), set(), set(), nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda *given: multiplied.add(given[1].dtype) or real(*given))
    matmul.use_fast_linears(layer)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.add(saved.dtype) or saved, lambda saved: saved):
        layer(torch.ones(80, 256, dtype=torch.bfloat16, requires_grad=True))
    assert multiplied == {torch.float32}
    assert kept == {torch.bfloat16}
