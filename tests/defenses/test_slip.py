"""`slip`, against a full SVD and stock transformers."""

import pytest
import targets
import torch

import bench
from bench import testing as tiny
from bench.models.weights import copy_with_weights

BATCH = bench.Batch(tiny.queries(3))
FAMILIES = ["llama", "gpt2", "gpt_neox"]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_projection_is_released_without_its_leading_singular_parts(family):
    net = tiny.network(family)
    served = targets.serve("slip:rank=3,layers=0,-1", net)
    assert served.secured_layers == [0, 2]
    for role in ["q", "k", "v", "o", *bench.mlp_roles(served.anatomy, 2)]:
        found = bench.find_projection(served.anatomy, 2, role)
        left, sizes, right = torch.linalg.svd(found.read(dict(net.named_parameters()))[0], full_matrices=False)
        released = served.offloaded[found.weight].public[found.rows]
        torch.testing.assert_close(released, left[:, 3:] * sizes[3:] @ right[3:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_split_products_give_the_victims_logits_to_rounding(family, dtype):
    exact = tiny.network(family).to(dtype).float()
    net = tiny.network(family).to(dtype)
    served, split = targets.serve("slip:rank=4", net), copy_with_weights(net, {})
    for name, new in served.deployment.replaced.items():
        split.set_submodule(name, new.module(**new.options, **new.public, **new.secret))
    own_error, error = ((targets.logits(one, BATCH) - targets.logits(exact, BATCH)).norm() for one in (net, split))
    assert served.is_victim
    assert error <= 1.5 * own_error + 1e-3


@pytest.mark.parametrize("checkpoint", [torch.bfloat16, torch.float16])
def test_a_16_bit_checkpoint_releases_no_finer_digits_when_it_runs_in_float32(checkpoint):
    narrow = targets.serve("slip:rank=4", tiny.network("llama").to(checkpoint))
    wide = targets.serve("slip:rank=4", tiny.network("llama").to(checkpoint).float())
    for name, released in wide.offloaded.items():
        assert released.public.dtype == torch.float32
        assert torch.equal(released.public, narrow.offloaded[name].public.float())
    assert not wide.is_victim


def test_the_factors_take_16_bits_and_at_most_half_of_a_matrixs_parts():
    masks = {name.split(".")[-2]: own.mask for name, own in targets.serve("slip:rank=12").offloaded.items()}
    assert (masks["q_proj"].size, masks["k_proj"].size) == (12, 8)
    assert {key.dtype.itemsize for mask in masks.values() for key in mask.keys.values()} == {2}


def test_a_matrix_of_zeros_is_split_into_zeros():
    own = targets.plugin("slip:rank=2").split(torch.zeros(8, 6), [])
    assert not any(tensor.any() for tensor in (own.public, own.mask.left, own.mask.right))


@pytest.mark.parametrize(
    ("params", "message"), [("layers=none", "nothing"), ("layers=3", "no layer 3"), ("rank=0", "rank")]
)
def test_wrong_parameters_are_refused(params, message):
    with pytest.raises(bench.InputError, match=message):
        targets.serve(f"slip:{params}")
