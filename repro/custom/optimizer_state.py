"""Turns all that a user's optimisers remember into arrays, and back, with no pickle.

`state_dict` would miss a counter kept on the optimiser, and `load_state_dict` changes dtypes.
"""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from repro.errors import UserError

PREFIX, STATE_FORMAT = "optimizer.", 1
STRUCTURE = f"{PREFIX}structure"
SEQUENCES = {"list": list, "tuple": tuple, "deque": deque}


def pack(optimizers: Sequence[Optimizer], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns a copy of each tensor's bytes, and as STRUCTURE, JSON that holds all the rest.

    What is no plain data, such as a function, is left out.
    """
    names = {id(weight): name for name, weight in weights.items()}
    packed: dict[str, Tensor] = {}

    def encode(x: Any) -> list[Any] | None:
        if id(x) in names:
            return ["weight", names[id(x)]]
        if isinstance(x, np.generic | np.ndarray):
            return ["numpy", x.tolist(), x.dtype.str]
        if x is None or type(x) in (bool, int, float, str):
            return ["value", x]
        if isinstance(x, Tensor):
            name, dtype = f"{PREFIX}{len(packed)}", str(x.dtype).removeprefix("torch.")
            packed[name] = x.detach().flatten().clone().view(torch.uint8)  # NumPy has no bf16
            return ["tensor", name, dtype, list(x.shape), x.device.type]
        if isinstance(x, torch.Generator):
            return ["generator", encode(x.get_state()), x.device.type]
        if isinstance(x, Optimizer):
            return ["optimizer", encode(vars(x))]
        if isinstance(x, dict):
            pairs = [(encode(key), encode(value)) for key, value in x.items()]
            return ["dict", [pair for pair in pairs if all(pair)]]
        x = tuple(x) if isinstance(x, torch.Size) else x
        if type(x) in SEQUENCES.values() and all(items := [encode(item) for item in x]):
            return [type(x).__name__, items, getattr(x, "maxlen", None)]
        return None

    text = json.dumps({"format": STATE_FORMAT, "optimizers": [*map(encode, optimizers)]})
    return packed | {STRUCTURE: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def unpack(
    packed: Mapping[str, Any], optimizers: Sequence[Optimizer], weights: Mapping[str, Tensor]
) -> None:
    """Fills optimisers that were just built. In place, since their parts may share objects."""
    device = next(iter(weights.values())).device

    def decode(node: Sequence[Any], old: Any = None) -> Any:
        kind, content, *more = node
        if kind in ("weight", "value"):
            return weights[content] if kind == "weight" else content
        if kind == "numpy":
            return np.array(content, more[0])[()]
        if kind == "tensor":
            dtype, shape, place = more
            new = torch.empty(shape, dtype=getattr(torch, dtype))
            new.view(-1).view(torch.uint8).copy_(torch.as_tensor(packed[content]))
            # A step count stays on the CPU, also in a run that has moved there from a GPU.
            return new if place == "cpu" and (not shape or device.type == "cpu") else new.to(device)
        if kind == "generator":
            return torch.Generator(more[0]).set_state(decode(content).cpu())
        if kind == "optimizer":
            if old is not None:
                decode(content, vars(old))
            return old
        if kind == "dict":
            filled = old if isinstance(old, dict) else {}
            for key, value in ((decode(key), value) for key, value in content):
                filled[key] = decode(value, filled.get(key))
            return filled
        olds = old if isinstance(old, list | tuple) and len(old) == len(content) else None
        items = [decode(item, olds[at] if olds else None) for at, item in enumerate(content)]
        if kind == "list" and isinstance(old, list):
            old[:] = items
            return old
        return deque(items, more[0]) if kind == "deque" else SEQUENCES[kind](items)

    stored = json.loads(torch.as_tensor(packed[STRUCTURE]).numpy().tobytes())
    if stored["format"] > STATE_FORMAT:
        raise UserError("This checkpoint is from a newer repro. Upgrade to resume the run.")
    for node, optimizer in zip(stored["optimizers"], optimizers, strict=True):
        decode(node, optimizer)
