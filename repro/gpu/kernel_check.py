"""Chooses the fused attention kernel only if it agrees with eager attention on this device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.func import vmap

from repro.errors import first_line
from repro.gpu.fused_attention import KernelFault, fused, why_unsuited
from repro.model.attention import Kernel, eager
from repro.model.variants import Variant
from repro.probes.attention import QueryStats

# The spread of a collapsed run's logits. At a smaller one, a row's top two would now and then lie
# within rounding of each other, and two sound kernels would disagree.
HUGE_LOGITS = 1e10
# The same happens where a cap levels off, so capped logits are tried at this many times the cap.
BEYOND_CAP = 10.0
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 3e-2}
LONGEST_CHECKED = 1024


def choose_kernel(
    variants: Sequence[Variant], dtype: torch.dtype, device: torch.device, wanted: str
) -> tuple[Kernel, str | None]:
    """Returns the kernel for `run.attention`, and any fault of the fused one that is news."""
    if not variants or wanted == "written_out" or (wanted == "auto" and device.type != "cuda"):
        return eager, None
    if reason := next(filter(None, (why_unsuited(v, dtype, device) for v in variants)), None):
        return eager, reason if wanted == "fused" else None
    fault = find_fault(fused, variants[0], dtype, device)
    return eager if fault else fused, fault


def find_fault(
    kernel: Kernel, variant: Variant, dtype: torch.dtype, device: torch.device
) -> str | None:
    """Says what is wrong with the kernel, as the rest of a sentence about it. None if nothing."""
    shape, draw = variant.shape, torch.Generator().manual_seed(0)
    # Triton compiles a kernel for the heads, and for whether 16 divides the length.
    length = min(shape.seq_len, LONGEST_CHECKED + shape.seq_len % 16)
    kv_heads = shape.kv_heads or shape.heads
    q, k, v, out_grad = (
        torch.randn(2, 1, length, heads, shape.head_dim, generator=draw).to(device).transpose(2, 3)
        for heads in (shape.heads, kv_heads, kv_heads, shape.heads)
    )
    for logit in (1.0, HUGE_LOGITS if variant.cap is None else BEYOND_CAP * variant.cap):
        gain = math.sqrt(logit / (variant.scale * math.sqrt(shape.head_dim)))
        inputs = [x.to(dtype) for x in (gain * q, gain * k, v, out_grad)]
        expected = attention_outcome(eager, variant, *inputs)
        try:
            errors = relative_errors(attention_outcome(kernel, variant, *inputs), expected)
        except torch.OutOfMemoryError:
            raise
        except KernelFault as fault:
            return str(fault)
        except Exception as error:
            return f"raised {first_line(error)}"
        for name, error_size in errors.items():
            if not error_size <= TOLERANCE[dtype]:
                wrong = "not finite" if math.isnan(error_size) else f"off by {error_size:.1%}"
                return f"gave {name} that were {wrong} at logits of {logit:g}"
    return None


def relative_errors(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    return {name: ((actual[name] - x).norm() / x.norm()).item() for name, x in expected.items()}


def attention_outcome(
    kernel: Kernel, variant: Variant, q: Tensor, k: Tensor, v: Tensor, out_grad: Tensor
) -> dict[str, Tensor]:
    """Returns all that a kernel gives for [N, B, H, T, D] inputs, by names that fit a sentence."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        seen: list[QueryStats] = []
        return kernel(q, k, v, variant, seen)[0], *seen[0]

    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        output, max_logit, entropy, top_weight = vmap(attend)(*leaves)
        grads = torch.autograd.grad(output, leaves, out_grad)
    # Saturated rows have no entropy, and give q and k no gradient. So each shares a norm.
    found = {
        "outputs": output.detach(),
        "gradients": torch.cat([grad.flatten() for grad in grads]),
        "max logits": max_logit,
        "entropies": torch.stack([entropy, top_weight]),
    }
    return {name: tensor.double() for name, tensor in found.items()}
