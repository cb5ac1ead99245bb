import os

import pytest

# Set before any library reads them: tests reach no hub and no W&B server.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("BENCH_DATA_DIR", None)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["BENCH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
