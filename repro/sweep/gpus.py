"""What each GPU offers. Asking opens a CUDA context, so a short-lived process does it."""

import json
import subprocess
import sys
from dataclasses import asdict, dataclass

from repro.errors import UserError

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
class Gpu:
    free_memory: int
    has_bf16: bool
    has_triton: bool


def peak_flops(name: str, precision: str) -> float | None:
    """None if it is not known, as for a slice of a GPU."""
    words = f" {name.replace('-', ' ')} "
    peaks = next((peaks for model, peaks in PEAK_TFLOPS.items() if f" {model} " in words), None)
    peak = peaks and peaks[precision != "bf16"]
    return peak * 1e12 if peak and " MIG " not in words else None


def find_gpus() -> list[Gpu]:
    import torch

    # Counting goes through NVML, and opens nothing.
    if not torch.cuda.device_count():
        return []
    code = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as m; m._describe()"
    asked = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if asked.returncode:
        raise UserError(
            f"PyTorch could not query the GPUs: {asked.stderr.strip()[-300:]}\nTo train on the "
            "CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )
    return [Gpu(**fields) for fields in json.loads(asked.stdout.splitlines()[-1])]


def _describe() -> None:
    import torch
    from torch.utils._triton import has_triton_package

    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        try:
            free = torch.cuda.mem_get_info(index)[0]
        except RuntimeError:  # full, or another process has it exclusively
            free = 0
        major = torch.cuda.get_device_capability(index)[0]
        gpus.append(Gpu(free, has_bf16=major >= 8, has_triton=major >= 7 and has_triton_package()))
    print(json.dumps([asdict(gpu) for gpu in gpus]))
