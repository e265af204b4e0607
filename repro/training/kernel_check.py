"""Compares an attention kernel with the written-out one, on the device that will train."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.func import vmap

from repro.model.kernels import Kernel, written_out
from repro.model.variants import Variant

Attend = Callable[..., tuple[Tensor, ...]]

# The spread of the logits: a healthy run's, and a collapsed one's.
LOGIT_SIZES = (1.0, 1e7)
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 3e-2}


def find_fault(
    kernel: Kernel,
    variant: Variant,
    dtype: torch.dtype,
    device: torch.device,
    stacked: bool,
    compiled: bool = False,
) -> str | None:
    """What is wrong with the kernel, as the rest of a sentence about it. None if nothing is."""
    shape = variant.shape
    size = (3, 2, 2, min(2, shape.heads), shape.seq_len, shape.head_dim)
    unit = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(device)
    unit = unit if stacked else unit[:, 0]

    def on_a_stack(kernel: Kernel) -> Attend:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
            return tuple(part for part in kernel(q, k, v, variant) if part is not None)

        return vmap(attend) if stacked else attend

    tested = torch.compile(on_a_stack(kernel), dynamic=False) if compiled else on_a_stack(kernel)
    for logit in LOGIT_SIZES:
        gain = math.sqrt(logit / (variant.scale * math.sqrt(shape.head_dim)))
        inputs = [x.to(dtype) for x in (gain * unit[0], gain * unit[1], unit[2])]
        expected = _outcome(on_a_stack(written_out), inputs)
        try:
            actual = _outcome(tested, inputs)
            errors = {n: ((actual[n] - x).norm() / x.norm()).item() for n, x in expected.items()}
        except Exception as error:
            return f"raised {first_line(error)}"
        for name, error_size in errors.items():
            if not error_size <= TOLERANCE[dtype]:
                wrong = "not finite" if math.isnan(error_size) else f"off by {error_size:.1%}"
                return f"gave {name} that were {wrong} at logits of {logit:g}"
    return None


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _outcome(attend: Attend, inputs: list[Tensor]) -> dict[str, Tensor]:
    leaves = [x.clone().requires_grad_() for x in inputs]
    with torch.enable_grad():
        output, *max_logit = attend(*leaves)
        grads = torch.autograd.grad(output, leaves, inputs[2].flip(-2))
    # One norm for all three: a saturated softmax leaves q and k no gradient to be relative to.
    found = {"outputs": output.detach().float(), "gradients": torch.stack(grads).float()}
    return found | ({"max logits": max_logit[0].float()} if max_logit else {})
