"""Finds the first call whose result is too large for float16, and the module that made it."""

import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class Overflows(TorchFunctionMode):
    """bf16 has the range of fp32, so only float16 is looked at."""

    def __init__(self) -> None:
        super().__init__()
        self.first = ""
        """Such as "square in blocks.0.norm (float16)"."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note(getattr(func, "__name__", "").strip("_"), args, kwargs, result)
        return result

    def note(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        is_narrow = isinstance(result, Tensor) and result.dtype == torch.float16
        if self.first or not is_narrow or "empty" in name or not _has_overflowed(result):
            return
        if not any(map(_has_overflowed, tree_leaves((args, kwargs)))):
            self.first = f"{name} in {_running_module()} (float16)"


def _has_overflowed(value: Any) -> bool:
    """Masks are -inf on purpose, so that does not count."""
    if isinstance(value, Tensor):
        return value.is_floating_point() and not bool((value < math.inf).all())
    return isinstance(value, float) and not value < math.inf


def _running_module() -> str:
    """Names the innermost module on the call stack, as the outermost one that holds it does."""
    running = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
            running.append(frame.f_locals["self"])
        frame = frame.f_back
    if not running:
        return "the loss"
    names = (
        name for outer in running[::-1] for name, m in outer.named_modules() if m is running[0]
    )
    return next(names) or type(running[0]).__name__
