"""Three implementations of causal attention with one signature.

Each takes q, k and v as [B, H, T, D], and returns the output and, if the variant asks for it,
each head's largest logit. Inputs are rounded to v's dtype; logits are always at least fp32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from repro.model.folded import backend_for, causal_attention
from repro.model.layers import soft_cap
from repro.model.variants import Variant

# Below this length the logits are smaller than the MLP's activations, and fusing saves little.
SHORTEST_FUSED = 128

Attended = tuple[Tensor, Tensor | None]
Kernel = Callable[[Tensor, Tensor, Tensor, Variant], Attended]


def written_out(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Attended:
    """Holds all T x T logits. Runs on any device, with any variant, under vmap."""
    logits = _wide_product(q.to(v.dtype), k.to(v.dtype).mT) * variant.scale
    positions = torch.arange(q.shape[-2], device=q.device)
    # The cap comes first: it would turn the mask's -inf into -cap.
    logits = soft_cap(logits, variant.cap).masked_fill(positions > positions[:, None], -torch.inf)
    max_logit = logits.detach().amax((0, 2, 3)) if variant.needs_max_logit else None
    return logits.softmax(-1).to(v.dtype) @ v, max_logit


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in at least fp32. For bf16 inputs its gradients are bf16 products, as in `fused`."""
    if a.dtype != torch.bfloat16:
        return a @ b
    # Not an autograd.Function: compiled under vmap, its backward would be ignored.
    narrow = (a @ b).float()
    return a.detach().float() @ b.detach().float() + (narrow - narrow.detach())


def fused(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Attended:
    """PyTorch's fused attention, which can neither cap the logits nor report them."""
    return causal_attention(q.to(v.dtype), k.to(v.dtype), v, variant.scale), None


def make_flex(seq_len: int, device: torch.device) -> Kernel:
    """FlexAttention: fused, with a cap and max logits. Its backward pass needs CUDA."""
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, seq_len, seq_len, device=device)

    def flex(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Attended:
        def capped(score: Tensor, *indices: Any) -> Tensor:
            return soft_cap(score, variant.cap)

        request = AuxRequest(max_scores=variant.needs_max_logit)
        out, aux = flex_attention(
            q.to(v.dtype), k.to(v.dtype), v, capped, mask, variant.scale, return_aux=request
        )
        return out, None if aux.max_scores is None else aux.max_scores.detach().amax((0, 2))

    return flex


def choose_kernel(
    variant: Variant, runs: int, compiled: bool, device: torch.device, wanted: str = "auto"
) -> Kernel:
    """`wanted` is `run.attention`."""
    pays = device.type == "cuda" and variant.shape.seq_len >= SHORTEST_FUSED
    if wanted == "written_out" or (wanted == "auto" and not pays):
        return written_out
    if variant.cap is None and not variant.needs_max_logit:
        return fused
    # FlexAttention has no rule for vmap, is fused only when compiled, and needs 16 channels.
    if device.type == "cuda" and runs == 1 and compiled and variant.shape.head_dim >= 16:
        return make_flex(variant.shape.seq_len, device)
    return written_out


def kernel_name(kernel: Kernel, dtype: torch.dtype, device: torch.device) -> str:
    return backend_for(dtype, device).name.lower() if kernel is fused else kernel.__name__
