"""The tiny models, as a plugin's author uses them."""

import bench


def test_a_saved_tiny_model_can_be_the_victim_of_a_cell(tmp_path):
    model = bench.testing.save(tmp_path / "victim", "gpt2", layers=4)
    small = {"profile": "nightly", "limit": 4, "fidelity_tokens": 128}
    (record,) = bench.run("darknetz", "untrained", model=model, out=tmp_path / "results", **small)
    assert (record.status, record.reason) == ("ok", None)
    assert record.metrics["kl"] > 0
