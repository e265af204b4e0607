"""Compiles the attention kernels for GPUs that are not here, and prints what they need as JSON.

usage: compile_attention.py CAPABILITY:HEAD_DIM:CAP...

It is a program because Triton cannot compile in a process that has imported its interpreter.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import triton
from triton.backends.compiler import GPUTarget

from repro.gpu.fused_attention import attend


class AbsentGpu:
    """All that Triton asks of a driver before it launches."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def needs(kernel):
    with TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary]
        usage = subprocess.check_output(command, text=True)
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products": sorted({*re.findall(r"(?:wg)?mma\.\S*(m\d+n\d+k\d+)", kernel.asm["ptx"])}),
    }


def compile_case(case):
    """Through the operator, so that Triton specialises on the arguments that it will really get."""
    capability, head_dim, cap = map(int, case.split(":"))
    triton.runtime.driver.set_active(AbsentGpu(capability))
    compiled.clear()
    q, k, v = (
        torch.zeros(2, 128, heads, head_dim, dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
        for heads in (4, 2 if cap else 4, 2 if cap else 4)
    )
    attend(q, k, v, 0.125, cap or None)[0].backward(q.detach())
    return [needs(kernel) for kernel in compiled]


compiled, run = [], triton.JITFunction.run
triton.JITFunction.run = lambda *given, **options: compiled.append(
    run(*given, **options | {"warmup": True})
)
print(json.dumps({case: compile_case(case) for case in sys.argv[1:]}))
