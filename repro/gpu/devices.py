"""Tries each GPU, and says why one cannot be used."""

import json
import re
import subprocess
import sys
import warnings
from dataclasses import asdict, dataclass
from importlib.util import find_spec

from repro.errors import first_line

OLDER_BUILD = "install PyTorch's build for CUDA 12.6 (see docs/gpu.md)"


@dataclass(frozen=True)
class Gpu:
    free_memory: int = 0
    has_bf16: bool = False
    has_triton: bool = False
    problem: str | None = None
    """Why it cannot be used, and the fix."""


def find_gpus() -> list[Gpu]:
    """Returns the visible GPUs. Trying one opens a CUDA context, so another process does it."""
    import torch

    # Counting opens nothing. A broken driver counts no GPU, and only a warning tells of it.
    with warnings.catch_warnings(record=True, action="always") as warned:
        count = torch.cuda.device_count()
    if not count and not any("CUDA initialization" in str(w.message) for w in warned):
        return []
    code = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as m; m._print_gpus()"
    asked = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if asked.returncode:
        return [Gpu(problem=f"PyTorch crashed on trying the GPUs: {asked.stderr.strip()[-300:]}")]
    return [Gpu(**fields) for fields in json.loads(asked.stdout.splitlines()[-1])]


def _print_gpus() -> None:
    print(json.dumps([asdict(gpu) for gpu in try_gpus()]))


def try_gpus() -> list[Gpu]:
    import torch

    try:
        torch.cuda.init()
    except RuntimeError as error:
        return [Gpu(problem=_driver_problem(error))]
    return [_try_gpu(index) for index in range(torch.cuda.device_count())]


def _driver_problem(error: RuntimeError) -> str:
    import torch

    # PyTorch names the newest CUDA that the driver runs, as 1000 x major + 10 x minor.
    if old := re.search(r"driver .* too old \(found version (\d+)\)", str(error)):
        major, rest = divmod(int(old[1]), 1000)
        return (
            f"The NVIDIA driver is too old: it runs CUDA {major}.{rest // 10}, and this PyTorch "
            f"needs {torch.version.cuda}. Update the driver, or {OLDER_BUILD}."
        )
    return (
        f"The NVIDIA driver did not start CUDA ({str(error).strip()}). Check that nvidia-smi "
        "works. After a driver's update, restart the machine."
    )


def _try_gpu(index: int) -> Gpu:
    import torch

    name = f"GPU {index} ({torch.cuda.get_device_name(index)})"
    major, minor = torch.cuda.get_device_capability(index)
    built = [int(number) for number in re.findall(r"sm_(\d+)", str(torch.cuda.get_arch_list()))]
    if 10 * major + minor < min(built, default=0):
        return Gpu(
            problem=f"{name} is too old: its compute capability is {major}.{minor}, and this "
            f"PyTorch needs {min(built) / 10}. Use a newer GPU, or {OLDER_BUILD}."
        )
    try:
        torch.ones(1, device=f"cuda:{index}").sum().item()
        free = torch.cuda.mem_get_info(index)[0]
    except RuntimeError as error:
        if re.search("out of memory|busy", str(error)):
            return Gpu(
                problem=f"{name} has no free memory, or another process holds it alone. Wait for "
                "the processes that nvidia-smi lists, or end them."
            )
        return Gpu(
            problem=f"{name} could not run a kernel ({first_line(error)}). Install a PyTorch that "
            f"is built for compute capability {major}.{minor}."
        )
    return Gpu(free, has_bf16=major >= 8, has_triton=major >= 7 and bool(find_spec("triton")))
