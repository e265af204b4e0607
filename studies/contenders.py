"""Trainers kept alive in processes of their own, so that they can take turns being timed."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from repro.sweep.cells import Cell
from repro.sweep.runner import run_stack
from repro.sweep.signals import StopSignal
from repro.sweep.stacking import Worker
from studies.plain_loop import PlainLoop

Job = tuple[Callable[..., None], tuple[Any, ...]]


class Contender:
    """Runs its jobs side by side, one process each. A turn trains `run_steps` steps in all."""

    def __init__(self, jobs: Sequence[Job], run_steps: int, compile_cache: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.jobs, self.run_steps = jobs, run_steps
        self.pools = [ProcessPoolExecutor(1, context, _use_cache, (compile_cache,)) for _ in jobs]
        self.peak_bytes()  # so that starting Python is not timed

    def turn(self) -> float:
        start = time.perf_counter()
        running = [
            pool.submit(f, *args) for pool, (f, args) in zip(self.pools, self.jobs, strict=True)
        ]
        for future in running:
            future.result()
        return time.perf_counter() - start

    def peak_bytes(self) -> int:
        return sum(pool.submit(_peak_bytes).result() for pool in self.pools)

    def close(self) -> None:
        for pool in self.pools:
            pool.shutdown()


def _use_cache(folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    sys.stdout = sys.stderr


def _peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    # Not getrusage: its peak starts from the parent process's.
    status = Path("/proc/self/status")
    if not status.exists():
        return int(psutil.Process().memory_info().rss)
    return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])


def our_turn(stack: list[Cell], worker: Worker) -> None:
    """Whole runs as a sweep makes them: initialisation, probes, logs, verdict and result."""
    for cell in stack:
        cell.folder.rewind({})
    run_stack(stack, worker, StopSignal(), lambda name, step: None)
    for cell in stack:
        if cell.folder.status() != "finished":
            raise RuntimeError(cell.folder.traceback_path.read_text())


_loops: list[PlainLoop] = []


def plain_turn(cell: Cell, mode: str, bf16: bool, nanogpt: Path | None) -> None:
    if not _loops:
        torch.set_num_threads(1)  # there is one such process on each core
        _loops.append(PlainLoop(cell, mode, bf16, nanogpt))
    _loops[0].train(cell.config.train.steps)


@cache
def matmul_rate(device: str, precision: str) -> float:
    """The best FLOP/s of a large square matmul, on every core."""
    size = 8192 if device == "cuda" else 2048
    x = torch.randn(size, size, device=device).to(
        torch.bfloat16 if precision == "bf16" else torch.float32
    )
    times = []
    for _ in range(10):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
