import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Tests share models and fixtures, and name them in configs as a user's code.
sys.path += sorted({str(path.parent) for path in Path(__file__).parent.glob("*/test_*.py")})
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_X_DISABLE_STATS="true")
os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
# Before anything imports Triton: `run.attention=fused` then runs on the CPU.
os.environ["TRITON_INTERPRET"] = "1"
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    os.environ["REPRO_CACHE"] = str(folder)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(folder / "wandb")
    return folder


@pytest.fixture(scope="session")
def corpus(cache):
    from repro.config.schema import DataConfig
    from repro.data.cache import prepare_corpus

    return prepare_corpus(DataConfig(), cache)


@pytest.fixture(autouse=True)
def no_compiler_trace():
    """pytest gives a handler to each logger that does not propagate. That turns this trace on."""
    logging.getLogger("torch.__trace").propagate = True
