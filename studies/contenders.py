"""The trainers that the benchmark times, each in its own process so that they can take turns.

Ours trains whole runs as a sweep does. The others are ordinary PyTorch loops, one run at a time.
"""

import importlib.util
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from repro.data.batches import training_batch
from repro.gpu.cuda_graph import on_side_stream, record
from repro.model.build import build_model
from repro.model.gelu import Gelu
from repro.model.layers import NORM_EPS, Norm
from repro.sweep.cells import Cell
from repro.sweep.signals import StopSignal
from repro.sweep.stack_training import run_stack
from repro.sweep.worker import Worker

LossFunction = Callable[[Tensor, Tensor], Tensor]

MODES = EAGER, COMPILED, GRAPH = "eager", "compiled", "compiled as one CUDA graph"
WARM_UP_STEPS = 3

Job = tuple[Callable[..., None], tuple[Any, ...]]


class PlainLoop:
    """Fused attention, fused AdamW, and clipping. No probes and no logs."""

    def __init__(self, cell: Cell, mode: str, bf16: bool, nanogpt: Path | None = None) -> None:
        """`mode` is one of MODES."""
        self.cell, self.bf16, self.step = cell, bf16, 0
        self.device, self.is_graph = torch.device(cell.config.run.device), mode == GRAPH
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # as nanoGPT's train.py does
        self.model, loss = _nanogpt(cell, nanogpt) if nanogpt else _our_model(cell)
        self.model.to(self.device)
        self.loss = loss if mode == EAGER else torch.compile(loss)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), cell.config.optim.lr, (0.9, 0.95), fused=True,
            capturable=self.is_graph,
        )  # fmt: skip
        shape = cell.config.train.batch_size, cell.config.train.seq_len + 1
        self.windows = torch.zeros(shape, dtype=torch.long, device=self.device)
        self.take_step = self._step
        if self.is_graph:
            with on_side_stream():
                for _ in range(WARM_UP_STEPS):
                    self._step()
                self.take_step = record(self._step)

    def _step(self) -> tuple[Tensor]:
        inputs, targets = self.windows[:, :-1].contiguous(), self.windows[:, 1:].contiguous()
        # A graph cannot hold autocast's cache of weights.
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16, not self.is_graph):
            loss = self.loss(inputs, targets)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return (loss.detach(),)

    def train(self, steps: int) -> float:
        train, tokens = self.cell.config.train, self.cell.corpus.train
        for _ in range(steps):
            self.step += 1
            batch = training_batch(tokens, 0, self.step, train.batch_size, train.seq_len)
            windows = torch.from_numpy(batch)
            self.windows.copy_(windows.pin_memory() if self.windows.is_cuda else windows, True)
            (loss,) = self.take_step()
        return loss.item()


def _sdpa(q: Tensor, k: Tensor, v: Tensor, variant: object) -> tuple[Tensor, None]:
    return F.scaled_dot_product_attention(q.to(v.dtype), k.to(v.dtype), v, is_causal=True), None


def _our_model(cell: Cell) -> tuple[nn.Module, LossFunction]:
    model = build_model(cell.config, cell.corpus.vocab_size)
    model.initialise(cell.config.seed)
    # As anyone would write it, with PyTorch's own layers.
    for name, module in list(model.named_modules()):
        if isinstance(module, Norm):
            model.set_submodule(name, nn.LayerNorm(cell.config.model.width, NORM_EPS, bias=False))
        elif isinstance(module, Gelu):
            model.set_submodule(name, nn.GELU())
    model.rope = None if model.rope is None else model.rope.to(cell.config.run.device)

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.head(model(inputs, _sdpa)[0]).flatten(0, 1), targets.flatten())

    return model, loss


@cache
def _nanogpt_module(checkout: Path) -> ModuleType:
    """Loaded once, so that a second run finds the first one's compiled code."""
    spec = importlib.util.spec_from_file_location("nanogpt_model", checkout / "model.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _nanogpt(cell: Cell, checkout: Path) -> tuple[nn.Module, LossFunction]:
    module = _nanogpt_module(checkout)
    shape = cell.config.model
    sizes = (
        cell.config.train.seq_len,
        -(-cell.corpus.vocab_size // 64) * 64,  # as its author advises
        shape.depth,
        shape.heads,
        shape.width,
    )
    model = module.GPT(module.GPTConfig(*sizes, dropout=0.0, bias=False))
    return model, lambda inputs, targets: model(inputs, targets)[1]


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
    queue = [stack]
    while queue:
        queue += run_stack(queue.pop(), worker, StopSignal(), lambda name, step: None).crashed
    for cell in stack:
        if not cell.folder.result().is_finished:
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
