"""The Triton attention as a PyTorch operator that works under autograd, vmap and the compiler.

Triton is imported only when the operator runs, since a CPU build of PyTorch comes without it.
"""

import os
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from repro.errors import first_line
from repro.model.attention import Attended
from repro.model.variants import Variant
from repro.numerics import soft_cap
from repro.probes.attention import QueryStats

MAX_HEAD_DIM = 128
# The kernels address one sequence with 32 bits, and its q, k and v may lie side by side.
MAX_SEQUENCE_ELEMENTS = 2**31 // 3

Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class KernelFault(Exception):
    """The kernel may be at fault. The message is the rest of a sentence about it."""


def fused(
    q: Tensor, k: Tensor, v: Tensor, variant: Variant, seen: list[QueryStats] | None = None
) -> Attended:
    """Does what `eager` does with our Triton kernel, which holds one tile of logits at a time."""
    output, _, totals, max_logits, entropies = attend(
        q.to(v.dtype), k.to(v.dtype), v, variant.scale, variant.cap
    )
    if seen is not None:
        seen.append(QueryStats(max_logits, entropies, 1 / totals))
    wanted = variant.needs_max_logit
    return output, soft_cap(max_logits.amax((0, 2)), variant.cap) if wanted else None


def why_unsuited(variant: Variant, dtype: torch.dtype, device: torch.device) -> str | None:
    """Says why the kernel cannot serve, as the rest of a sentence about it. None if it can."""
    shape = variant.shape
    if os.environ.get("TRITON_INTERPRET") == "1":
        if dtype != torch.float32:
            return "needs fp32 in Triton's interpreter, which multiplies bf16 wrongly"
    elif device.type != "cuda":
        return "needs a GPU"
    elif dtype != torch.bfloat16:
        return "needs bf16"
    if not find_spec("triton"):
        return "needs Triton"
    if shape.head_dim > MAX_HEAD_DIM:
        return f"takes at most {MAX_HEAD_DIM} channels a head"
    if shape.seq_len * shape.heads * shape.head_dim > MAX_SEQUENCE_ELEMENTS:
        return "cannot address so long a sequence"
    if not (isinstance(variant.scale, int | float) and variant.scale > 0):
        return "needs a scale that is a number above 0"
    return None


@torch.library.custom_op("repro::attend", mutates_args=())
def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Five:
    """Returns the output, and each row's top score, sum of exponentials, max logit and entropy."""
    from repro.gpu.triton_attention import forward_kernel

    outputs = _allocate_outputs(q, k, v, scale, cap)
    _launch(forward_kernel, [*map(_with_adjacent_channels, (q, k, v)), *outputs], scale, cap)
    return outputs


@torch.library.custom_op("repro::attend_backward", mutates_args=())
def _attend_backward(
    q: Tensor, k: Tensor, v: Tensor, out_grad: Tensor, top_scores: Tensor, totals: Tensor,
    scale: float, cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    from repro.gpu.triton_attention import key_value_grad_kernel, query_grad_kernel

    q_grad, k_grad, v_grad = _allocate_grads(q, k, v)
    inputs = [*map(_with_adjacent_channels, (q, k, v, out_grad))]
    rows = [top_scores.contiguous(), totals.contiguous(), totals.new_empty(totals.shape)]
    _launch(query_grad_kernel, [*inputs, q_grad, *rows], scale, cap)
    _launch(key_value_grad_kernel, [*inputs, k_grad, v_grad, *rows], scale, cap)
    return q_grad, k_grad, v_grad


def _launch(kernel: Any, tensors: list[Tensor], scale: float, cap: float | None) -> None:
    from repro.gpu.triton_attention import launch

    try:
        launch(kernel, tensors, scale, cap)
    except Exception as error:
        raise KernelFault(f"raised {first_line(error)}") from error


def _with_adjacent_channels(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _empty_heads(like_BHTD: Tensor) -> Tensor:
    """Allocates heads laid out as [B, T, H, D], so that joining them copies nothing."""
    return like_BHTD.new_empty(like_BHTD.transpose(1, 2).shape).transpose(1, 2)


@attend.register_fake
def _allocate_outputs(q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Five:
    # A variant may return any shape, and a kernel would read past the end of a wrong one.
    if k.shape != v.shape or k[:, 0].shape != q[:, 0].shape or q.shape[1] % k.shape[1]:
        raise ValueError(f"q, k and v do not fit together: {[list(x.shape) for x in (q, k, v)]}")
    top_scores, totals, max_logits, entropies = (
        q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(4)
    )
    return _empty_heads(q), top_scores, totals, max_logits, entropies


@_attend_backward.register_fake
def _allocate_grads(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_heads(q), _empty_heads(k), _empty_heads(v)


@attend.register_vmap
def _attend_stack(
    info: Any, in_dims: tuple[int | None, ...], q: Tensor, k: Tensor, v: Tensor,
    scale: float, cap: float | None,
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:  # fmt: skip
    """Folds the runs of a stack into the batch, so that one launch serves them all."""
    folded = (
        (x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)).flatten(0, 1)
        for x, dim in zip((q, k, v), in_dims, strict=False)
    )
    outputs = tuple(x.unflatten(0, (info.batch_size, -1)) for x in attend(*folded, scale, cap))
    return outputs, (0,) * len(outputs)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Five) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:3])
    ctx.scale, ctx.cap = inputs[3:]
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, out_grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, top_scores, totals = ctx.saved_tensors
    return *_attend_backward(q, k, v, out_grad, top_scores, totals, ctx.scale, ctx.cap), None, None


attend.register_autograd(_backward, setup_context=_save_for_backward)
