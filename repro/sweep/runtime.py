"""Process-wide settings that make training fast and repeatable."""

import ctypes
import logging
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from repro.config.identity import program_key
from repro.config.schema import RunConfig
from repro.data.cache import cache_root
from repro.hashing import digest
from repro.sweep.cells import Cell
from repro.sweep.worker import Worker

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Stops glibc from returning each step's tensors to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


@cache
def silence_compiler_hints() -> None:
    """Hides three hints of PyTorch's compiler that no user can or should act on.

    Triton's own libdevice serves, TF32 is not the fp32 that was asked for, and we autotune no
    matmul.
    """
    warnings.filterwarnings("ignore", ".*Triton's bundled libdevice|TensorFloat32 tensor cores")
    logger = logging.getLogger("torch._inductor.utils")
    logger.addFilter(lambda record: "Not enough SMs" not in str(record.msg))


def compiled_marker(cell: Cell, width: int) -> Path:
    """Names a file that exists once such a stack has been compiled, for `repro plan`."""
    config = cell.config
    same_code = replace(
        config, train=replace(config.train, steps=1), run=RunConfig(config.run.device)
    )
    name = digest([program_key(same_code, cell.corpus.fingerprint), width, torch.__version__])
    return cache_root(config) / "compiled" / f"{name}.seen"


@contextmanager
def tuned_runtime(worker: Worker, cache_dir: Path) -> Iterator[None]:
    """Sets a worker's threads, GPU and compiler caches for the length of the block."""
    default = str(cache_dir.absolute() / "compiled")
    compiled = os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", default)
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(compiled, "triton")))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(worker.threads))
    keep_freed_memory()
    if worker.gpu is not None:
        torch.cuda.set_device(worker.gpu)
        silence_compiler_hints()
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    # Saturated softmaxes are full of denormals, which some CPUs multiply very slowly.
    torch.set_flush_denormal(True)
    torch.set_num_threads(worker.threads)
    # Threads would otherwise add up the embedding's gradient in a different order each time.
    needs_order = worker.gpu is None and worker.threads > 1
    if needs_order:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with torch.random.fork_rng(devices=[]):  # every step seeds the generator
            yield
    finally:
        if needs_order:
            torch.use_deterministic_algorithms(deterministic)
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)
