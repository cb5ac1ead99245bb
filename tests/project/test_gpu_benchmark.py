"""benchmarks/gpu.py runs at a toy size, so that it works when there is a GPU to run it on."""

import re

import made_up_benchmarks
from places import ROOT


def test_every_part_measures_our_code_and_its_peer(tmp_path, monkeypatch, capfd):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import gpu

    status = gpu.main(["--toy", "--data-dir", str(made_up_benchmarks.fill(tmp_path, 3))])

    out, err = capfd.readouterr()
    assert status == 0, err
    assert len(rates := re.findall(r"([\d.e-]+) TFLOP/s, after", out)) == 6
    assert len(re.findall(r"compiled [1-9]\d* graphs", out)) == 2  # On a CPU, only the plain loops compile.
    assert min(map(float, rates)) > 0
    assert len(re.findall(r"Ours is [\d.]+ times as fast", out)) == 5
    assert len(re.findall(r"cold \| \d+ s\. The attack took", out)) == 2
