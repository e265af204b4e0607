"""PyTorch's fused attention on a named backend, with a stack folded into the batch.

vmap's own rule for that call hides `requires_grad`, so a backend would save no logsumexp for its
backward pass. This operator's rule unwraps the stack first.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def backend_for(dtype: torch.dtype, device: torch.device) -> SDPBackend:
    """FlashAttention takes no fp32 on CUDA, and is the only fused backend on the CPU."""
    if device.type == "cuda" and dtype != torch.bfloat16:
        return SDPBackend.EFFICIENT_ATTENTION
    return SDPBackend.FLASH_ATTENTION if device.type != "meta" else SDPBackend.MATH


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    with sdpa_kernel(backend_for(v.dtype, v.device)):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)


def _attend_stack(
    info: Any, in_dims: tuple[int | None, ...], q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, int]:
    q, k, v = (
        (x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)).flatten(0, 1)
        for x, dim in zip((q, k, v), in_dims, strict=False)
    )
    return _attend(q, k, v, scale).unflatten(0, (info.batch_size, -1)), 0


_NAME = "repro::causal_attention"
torch.library.define(_NAME, "(Tensor q, Tensor k, Tensor v, float scale) -> Tensor")
torch.library.impl(_NAME, "CompositeImplicitAutograd", _attend)
torch.library.register_vmap(_NAME, _attend_stack)
causal_attention = torch.ops.repro.causal_attention
