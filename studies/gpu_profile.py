"""Where a stack's time goes: one probe and the steps up to it, in a stack of `gpu_quick`."""

import time

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from repro.data.cache import cache_root
from repro.store.records import Record
from repro.sweep.assembly import make_stack
from repro.sweep.costs import step_flops
from repro.sweep.machine import peak_flops
from repro.sweep.runtime import tuned_runtime
from repro.sweep.worker import Worker
from repro.training.loop import CHECK_EVERY
from repro.training.precision import PRECISIONS
from studies.publishing import markdown_table
from studies.sweeps import cells_for

SHOWN = 15


def measure(size: str, device: str) -> Record:
    """On the CPU, for a rehearsal, it lists PyTorch's operators in place of kernels."""
    overrides = f"model={size}", "norm=none", "data=stdlib", f"run.device={device}"
    cells, on_gpu = cells_for("experiment=gpu_quick", *overrides), device == "cuda"
    config, corpus = cells[0].config, cells[0].corpus
    steps = config.probe_every
    with tuned_runtime(Worker(1, 0 if on_gpu else None), cache_root(config)):
        execution: Record = {}
        stack = make_stack([cell.config for cell in cells], corpus, execution=execution)

        def train() -> tuple[float, float]:
            """The seconds of the steps, and of the probe."""
            start = time.perf_counter()
            for _ in range(steps // CHECK_EVERY):
                stack.read([stack.train_step() for _ in range(CHECK_EVERY)])
            middle = time.perf_counter()
            stack.probe()
            return middle - start, time.perf_counter() - middle

        train()
        training, probing = train()
        with profile(
            activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]
        ) as seen:
            train()
    kernels = [
        {
            "name": event.key,
            "calls": event.count / steps,
            "ms": (event.self_device_time_total if on_gpu else event.self_cpu_time_total)
            / 1e3
            / steps,
        }
        for event in seen.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    ]
    peak = (
        peak_flops(torch.cuda.get_device_name(), PRECISIONS[config.train.precision].is_mixed)
        if on_gpu
        else None
    )
    flops = len(cells) * steps * step_flops(config, corpus.vocab_size)
    return {
        "size": size,
        "runs": len(cells),
        **execution,
        "step_ms": 1e3 * training / steps,
        "probe_ms": 1e3 * probing / steps,
        "busy_ms": sum(kernel["ms"] for kernel in kernels),
        "mfu": peak and flops / (training + probing) / peak,
        "kernels": sorted(kernels, key=lambda kernel: -kernel["ms"])[:SHOWN],
    }


def render(found: Record) -> str:
    mfu = f" That is {found['mfu']:.1%} MFU, without logs." if found["mfu"] else ""
    rows = [[f"{k['ms']:.3f}", f"{k['calls']:g}", f"`{k['name'][:80]}`"] for k in found["kernels"]]
    summary = (
        f"A step of {found['runs']} runs at {found['size']}, with {found['attention']} attention "
        f"and {'a' if found['cuda_graph'] else 'no'} graph, takes {found['step_ms']:.2f} ms, and "
        f"probes add {found['probe_ms']:.2f} ms. The device is busy for {found['busy_ms']:.2f} ms "
        f"of the two.{mfu}"
    )
    return "\n\n".join(
        [
            summary,
            *found["fallbacks"],
            markdown_table([["ms a step", "calls a step", "kernel"], *rows]),
        ]
    )
