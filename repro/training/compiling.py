"""How a stack's computations are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def start_afresh() -> None:
    """Earlier programs' code would count toward the limit at which dynamo turns eager."""
    torch.compiler.reset()


def compile_loss(function: Function, device: torch.device) -> Function:
    options: dict[str, Any] = {}
    if device.type == "cuda":
        # Triton would fuse a multiply and an add, and round a huge logit unlike its row's maximum.
        options["emulate_precision_casts"] = True
    return cast(Function, torch.compile(function, dynamic=False, options=options))


def compile_update(function: Function, device: torch.device) -> Function:
    """On the CPU, one program serves every size and stack width. A GPU's is tuned to its size."""
    return cast(Function, torch.compile(function, dynamic=device.type == "cpu"))
