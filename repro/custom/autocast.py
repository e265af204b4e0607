"""Makes `torch.autocast` treat a user's model alike alone and in a stack, with fp32 logits.

vmap breaks a call such as `linear` or `softmax` into parts before autocast sees it, so autocast
would cast the parts and not the call. Here those calls are cast first, as autocast does on a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from repro.tracer.watcher import without_dispatch

# The calls on autocast's lists that vmap takes apart, by their names in torch and its functional.
PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum")
IN_LOW_PRECISION = (
    *PRODUCTS, "linear", "scaled_dot_product_attention", "addmm", "addbmm", "addmv", "addr", "mv",
    "linalg_multi_dot", "linalg_vecdot", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "prelu",
)  # fmt: skip
IN_FP32 = (
    "softmax", "log_softmax", "special_softmax", "special_log_softmax", "softmin", "logsumexp",
    "layer_norm", "rms_norm", "group_norm", "linalg_matrix_norm", "cosine_similarity", "cdist",
    "tensordot", "dot", "cross", "cross_entropy", "binary_cross_entropy_with_logits", "nll_loss",
    "poisson_nll_loss", "l1_loss", "mse_loss", "cosine_embedding_loss", "hinge_embedding_loss",
    "kl_div",
)  # fmt: skip

# A mode does not see the calls within a call. These two hold attention, and the forward pass that
# activation checkpointing repeats.
OPENED = {f: without_dispatch(f) for f in (F.multi_head_attention_forward, torch.autograd.grad)}


class CastCalls(TorchFunctionMode):
    """Casts the inputs of the calls above wherever autocast is on, for sequences of `length`."""

    def __init__(self, device_type: str, length: int) -> None:
        super().__init__()
        self.device_type, self.length = device_type, length

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in OPENED:
            with self:
                return OPENED[func](*args, **kwargs)
        if name == "unflatten":  # under a mode, the compiler cannot trace the method
            func = torch.unflatten
        is_listed = (name in IN_LOW_PRECISION or name in IN_FP32) and kwargs.get("out") is None
        if not (is_listed and torch.is_autocast_enabled(self.device_type)):
            return func(*args, **kwargs)

        dtype = torch.float32 if name in IN_FP32 else torch.get_autocast_dtype(self.device_type)
        args, kwargs = _each_float(lambda x: x.to(dtype), (args, kwargs))
        with torch.autocast(self.device_type, enabled=False):
            # The math backend of scaled_dot_product_attention then forms its logits in fp32.
            result = IN_TWO_STEPS.get(name, func)(*args, **kwargs)
            if not (name in PRODUCTS and self._are_logits(result, args)):
                return result
            # As in our own attention: the logits are fp32, and their gradients are not.
            args, kwargs = _each_float(lambda x: x.detach().float(), (args, kwargs))
            gradient_only = (result - result.detach()).nan_to_num(0)  # a mask's -inf gives NaN
            return func(*args, **kwargs) + gradient_only

    def _are_logits(self, product: Tensor, factors: tuple[Any, ...]) -> bool:
        """Tells whether a product has a number for each pair of positions, and no weight in it."""
        has_weight = any(isinstance(x, Tensor) and x.ndim < 3 for x in factors[-2:])
        return product.shape[-2:] == (self.length, self.length) and not has_weight


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(input, weight) if bias is None else F.linear(input, weight) + bias


def _add_product(
    input: Tensor, *factors: Tensor, beta: float = 1, alpha: float = 1, **named_factors: Tensor
) -> Tensor:
    left, right = *factors, *(named_factors[name] for name in sorted(named_factors))
    product = alpha * (left @ right)
    return product + beta * input if beta else product  # with beta=0, `input` may be garbage


# vmap rounds a product before it adds to it, so a run that trains alone must too.
IN_TWO_STEPS: dict[str, Callable[..., Tensor]] = {
    "linear": _linear,
    "addmm": _add_product,
    "baddbmm": _add_product,
}


def _each_float(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applies `change` to the tensors that autocast would cast, which leaves out float64."""
    if type(value) in (tuple, list):
        return type(value)([_each_float(change, item) for item in value])
    if isinstance(value, dict):
        return {key: _each_float(change, item) for key, item in value.items()}
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return change(value) if is_float and value.dtype != torch.float64 else value
