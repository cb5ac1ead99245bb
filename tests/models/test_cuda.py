import pytest
import torch
from comparing import close

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


@pytest.mark.parametrize("attack", ["ft-all", "sem"])
def test_a_gpu_gives_the_cpus_figures_in_float32(attack, world, tmp_path):
    (cpu,), (gpu,) = (world.run("darknetz", attack, tmp_path / d, device=d, dtype="float32") for d in ("cpu", "cuda"))
    assert gpu.metrics["kl"] == close(cpu.metrics["kl"], 1e-2)


@pytest.mark.parametrize("defense", ["solid", "sap-dp", "taylormlp:columns=8,tokens=256"])
def test_bfloat16_trains(defense, world, tmp_path):
    (record,) = world.run(defense, "sem-tuned", tmp_path, device="cuda", dtype="bfloat16", autocast=True)
    assert record.curve[-1].loss < record.curve[0].loss


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="There is one GPU.")
def test_two_gpus_give_the_figures_of_one(world, tmp_path):
    (one,), (two,) = (world.run("solid", "ft-all", tmp_path / str(n), device="cuda", shards=n) for n in (1, 2))
    assert two.metrics["kl"] == close(one.metrics["kl"], 1e-3)
