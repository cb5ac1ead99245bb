import gc
import logging
import os
import signal

import pytest

# Set before any library reads them: tests reach no hub and no W&B server.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("BENCH_DATA_DIR", None)
# A shell's background job inherits Ctrl-C as ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The libraries keep millions of objects, which Python would otherwise search for cycles again and again.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def _tuned_allocator():
    """The tests train on a CPU, so they tune their process as the command does."""
    from bench.models.cpu.allocator import tune_allocator

    tune_allocator()


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    for name in ("BENCH_CACHE_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    from world import World

    return World.build(tmp_path_factory.mktemp("world"))


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `bench` in an empty folder, and returns its exit status, standard output and standard error."""
    from bench.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("bench")
    for name in ("handlers", "propagate"):  # The command sets these; other tests read the log.
        monkeypatch.setattr(log, name, getattr(log, name))
    return run
