"""Makes activation checkpointing repeat a watched pass in the way that it ran.

A watched pass is eager, but its backward pass may come after the `watch` block. A compiled block
would then save other tensors, which raises, or draw other dropout masks, which spoils the gradient.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from repro.tracer.calls import is_flex, run_flex


def keep_checkpoints_eager() -> None:
    """Has every checkpoint that is now running do its recomputation eagerly."""
    # PyTorch gives a say in the recomputation only to the caller of `checkpoint`.
    module = vars(torch.utils.checkpoint)
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is module:
            names = frame.f_locals
            if frame.f_code.co_name == "forward":  # use_reentrant=True
                _make_eager(names.get("ctx"), "run_function")
            elif paused := getattr(names.get("gen"), "gi_frame", None):
                _make_eager(paused.f_locals.get("new_frame"), "recompute_fn")
        frame = frame.f_back


def _make_eager(owner: object, name: str) -> None:
    function = getattr(owner, name, None)
    if function is not None and not isinstance(function, _Eagerly):
        setattr(owner, name, _Eagerly(function))


class _Eagerly(TorchFunctionMode):
    """Calls a function as it runs under a Watcher, but measures nothing."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The stance cannot be set from compiled code, such as a compiled training step.
        return torch.compiler.disable(self._run)(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        with torch.compiler.set_stance("force_eager"), self:
            return self._function(*args, **kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keep_checkpoints_eager()  # those nested in this one
        return run_flex(func, args) if is_flex(func) else func(*args, **(kwargs or {}))
