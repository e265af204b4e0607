"""Finds out what the hardware offers."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import psutil

from repro.gpu.devices import find_gpus

# For a cluster's GPUs, which the submitting machine cannot see. A stack too wide for one splits.
ASSUMED_GPU_MEMORY = 40 * 2**30

# Dense bf16 and plain fp32 TFLOP/s from NVIDIA's data sheets. The first name that fits counts.
PEAK_TFLOPS = {
    "H100 PCIe": (756, 51),
    "H100 NVL": (835, 60),
    "H200 NVL": (835, 60),
    "H100": (989, 67),
    "H200": (989, 67),
    "A100": (312, 19.5),
    "L40S": (362, 91.6),
    "T4": (None, 8.1),
}


@dataclass(frozen=True)
class Machine:
    """The cores, memory, GPUs and compilers that a sweep can use."""

    cores: int
    memory: int
    cpu_has_bf16: bool
    has_compiler: bool
    gpus: int = 0
    """How many can be used."""
    gpu_memory: int = 0
    """Free on the emptiest GPU."""
    gpu_has_bf16: bool = False
    is_remote: bool = False
    gpu_free: Mapping[int, int] = field(default_factory=dict)
    """On each GPU that can be used, by its index, where that is known."""
    gpu_can_compile: bool = True
    gpu_problems: tuple[str, ...] = ()
    """Why each other GPU cannot be used."""

    def lacks_to_compile(self, device: str) -> str | None:
        if device == "cuda":
            return None if self.gpu_can_compile else "Triton for this GPU (or no gcc or Python.h)"
        return None if self.has_compiler else "C++ compiler (or no Python.h)"


@cache
def this_machine() -> Machine:
    import torch

    found = find_gpus()
    gpus = [gpu for gpu in found if not gpu.problem]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Slurm does not always confine a job to the cores that it gave it.
    allotted = float(os.environ.get("SLURM_CPUS_PER_TASK") or "inf")
    memory = psutil.virtual_memory().total
    # Inductor tries this one alone. Triton builds its launchers with a C compiler.
    cxx = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    has_cc = _can_build("CC", "gcc", "clang")
    return Machine(
        cores=max(1, round(min(cores or 1, _container_limit("cpu.max"), allotted))),
        memory=int(min(memory, _container_limit("memory.max"))),
        cpu_has_bf16=bool(torch.cpu.get_capabilities().get("avx512_bf16")),
        has_compiler=_can_build("CXX", cxx),
        gpus=len(gpus),
        gpu_memory=max((gpu.free_memory for gpu in gpus), default=0),
        gpu_has_bf16=bool(gpus) and all(gpu.has_bf16 for gpu in gpus),
        gpu_free={index: gpu.free_memory for index, gpu in enumerate(found) if not gpu.problem},
        gpu_can_compile=has_cc and all(gpu.has_triton for gpu in gpus),
        gpu_problems=tuple(gpu.problem for gpu in found if gpu.problem),
    )


def _can_build(variable: str, *defaults: str) -> bool:
    names = [os.environ[variable]] if variable in os.environ else defaults
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return has_headers and any(shutil.which(name) for name in names)


def thread_limit() -> float:
    """Returns the most threads that a job may use, where a launcher starts many jobs at once."""
    if os.environ.get("SUBMITIT_EXECUTOR") == "local":
        return 1
    asked = os.environ.get("OMP_NUM_THREADS", "")  # joblib sets this
    return int(asked) if asked.isdigit() else float("inf")


def cluster_node(has_gpu: bool) -> Machine:
    """Describes a node that we cannot see. Its CPU is taken to be like this machine's."""
    here = this_machine()
    return Machine(
        here.cores, here.memory, here.cpu_has_bf16, here.has_compiler,
        int(has_gpu), ASSUMED_GPU_MEMORY, has_gpu, is_remote=True,
    )  # fmt: skip


def _container_limit(name: str) -> float:
    try:
        limit, *period = Path("/sys/fs/cgroup", name).read_text().split()
        return int(limit) / int(period[0] if period else 1)
    except (OSError, ValueError):
        return float("inf")


def peak_flops(name: str, uses_tensor_cores: bool) -> float | None:
    """Returns a GPU's peak FLOP/s, or None if that is not known, as for a slice of one."""
    words = f" {name.replace('-', ' ')} "
    peaks = next((peaks for model, peaks in PEAK_TFLOPS.items() if f" {model} " in words), None)
    peak = peaks and peaks[not uses_tensor_cores]
    return peak * 1e12 if peak and " MIG " not in words else None
