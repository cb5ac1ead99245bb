"""`weighted_sums` is what an accelerator runs. Here it runs on the host, beside the host's own checksum."""

import pytest
import torch

from bench.common import checksums as module
from bench.common.checksums import ROW, checksums, weighted_sums

BOTH = [lambda tensor: checksums([tensor]), lambda tensor: weighted_sums(tensor.flatten()).tolist()]


def test_the_sums_are_pythons_exact_ones_even_for_the_largest_words(monkeypatch):
    monkeypatch.setattr(module, "WORDS_AT_ONCE", ROW)
    words = torch.cat([torch.full((ROW,), -(2**15)), torch.arange(ROW + 5) % 2**15]).short()
    lanes = module._factors(words.device).tolist()
    wanted = [
        [sum(w * f for w, f in zip(row.tolist(), lane, strict=False)) for lane in lanes] for row in words.split(ROW)
    ]
    assert weighted_sums(words).tolist() == wanted
    assert len(set(zip(*lanes, strict=True))) == ROW  # So any two different words of a row can't be swapped unseen.


@pytest.mark.parametrize("checksum", BOTH)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_any_bit_and_any_swap_changes_a_checksum(checksum, dtype):
    matrix = torch.randn(5, ROW // 2 + 1, generator=torch.Generator().manual_seed(0)).to(dtype)
    changed = [matrix.clone() for _ in range(8 * dtype.itemsize + 2)]
    for bit, each in enumerate(changed[:-2]):
        each.view(torch.uint8)[-1, bit // 8 - dtype.itemsize] ^= 1 << bit % 8
    changed[-2][0, :2] = matrix[0, :2].flip(0)
    changed[-1][0, :2] *= -1  # Two sign bits, which cancel in a sum that wraps.
    found = [str(checksum(each)) for each in [matrix, *changed, matrix[[1, 0, 2, 3, 4]], matrix.flip(0)]]
    assert len(set(found)) == len(found)
    assert checksum(matrix.T.contiguous().T) == checksum(matrix)


def test_a_checksum_covers_the_dtype_and_the_shape():
    zeros = torch.zeros(6, dtype=torch.float16)
    found = checksums([zeros, zeros.view(2, 3), zeros.bfloat16(), zeros[:0], zeros[0], zeros[::2][:1], zeros.bool()])
    assert len(set(found)) == len(found)
