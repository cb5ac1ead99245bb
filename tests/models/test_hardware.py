"""A GPU that torch can't use stops no run on the CPU, and what is not supported is refused with the reason."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import bench
from bench.models import hardware

MAKEFILE = Path(__file__).parents[2] / "Makefile"
needs_make = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed.")


@pytest.fixture(autouse=True)
def _no_gpu_and_no_warning_yet(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    hardware._warn_once.cache_clear()


@pytest.fixture
def old_driver(monkeypatch):
    """As with torch for CUDA 13 on a driver for CUDA 12: the GPU is counted, and starting CUDA fails."""

    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    monkeypatch.setattr(torch.cuda.random, "_lazy_init", start)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_cell_runs_on_the_cpu_beside_an_old_driver(device, old_driver, world, tmp_path, caplog):
    (record,) = world.run("darknetz", "sem", tmp_path, device=device, limit=4)
    assert record.status == "ok", record.reason
    assert caplog.text.count("make run TORCH=torch==2.10.0") == (device is None)


def test_a_plan_is_made_beside_an_old_driver(old_driver, world, tmp_path):
    from bench.workflows.plan import speed

    speed._measure.cache_clear()
    assert bench.forecast("darknetz", "sem", out=tmp_path, **world.settings(device="cpu"))


def test_a_gpu_with_an_old_driver_is_refused_with_the_fix(old_driver):
    with pytest.raises(bench.InputError, match=r"CUDA 13\.0.*driver is too old.*torch==2\.10\.0"):
        hardware.choose_device("cuda:0")


def test_a_build_without_cuda_is_named_only_beside_a_driver(monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    for program in (None, "/usr/bin/nvidia-smi"):
        monkeypatch.setattr(shutil, "which", {"nvidia-smi": program}.get)
        assert hardware.choose_device(None) == "cpu"
        assert ("built without CUDA" in caplog.text) == bool(program)


def test_a_mac_runs_on_its_cpu_and_mps_is_refused(monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(hardware, "_why_no_cuda", lambda: None)
    assert hardware.choose_device(None) == "cpu"
    assert "(mps) is not supported" in caplog.text
    with pytest.raises(bench.InputError, match=r"float64.*--device cpu"):
        hardware.choose_device("mps")


def make(folder, *arguments):
    command = ["make", "-f", MAKEFILE, *arguments]
    return subprocess.run(command, cwd=folder, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)


@needs_make
def test_make_refuses_windows(tmp_path):
    done = make(tmp_path, "run", "OS=Windows_NT")
    assert (done.returncode, "WSL 2" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


@needs_make
def test_make_installs_another_torch_once_and_remembers_it(tmp_path):
    (tmp_path / ".venv").mkdir()
    (tmp_path / "pyproject.toml").touch()
    (pip := tmp_path / "pip").write_text("#!/bin/sh\n")
    pip.chmod(0o755)

    def installed(*arguments):
        printed = make(tmp_path, ".venv/running", "PYTHON=true", "BIN=.", *arguments).stdout
        for file in [tmp_path / "pyproject.toml", *(tmp_path / ".venv").iterdir()]:
            os.utime(file, (1e9, 1e9))  # So that the next change is later, however coarse the clock.
        return [word.strip("'") for word in printed.split() if "torch==" in word]

    older = "torch==2.10.0"
    assert installed() not in ([], [older])
    assert (installed(f"TORCH={older}"), installed(f"TORCH={older}"), installed()) == ([older], [], [])
    (tmp_path / "pyproject.toml").touch()
    assert installed() == [older]
