"""Turns what a user's loop says of its run into settings that can be stored and hashed."""

import dataclasses
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from repro.errors import UserError
from repro.store.records import Record


def run_settings(norm: str, lr: float, seed: int, size: int | None, settings: Any) -> Record:
    """Returns all that names a Recorder's folder."""
    values = {str(key): value for key, value in plain(settings or {}).items()}
    values |= {"norm.name": str(norm), "optim.lr": float(lr), "seed": int(seed)}
    return values if size is None else values | {"model.size": int(size)}


def plain(value: Any) -> Any:
    """Returns a value as JSON's types, the same in every process. Those stay as they are."""
    match value:
        case Enum():
            return plain(value.value)
        case torch.Tensor():
            value = value.detach().cpu()
            return plain((value.float() if value.dtype == torch.bfloat16 else value).numpy())
        case np.ndarray():
            return plain(list(value) if value.ndim else value[()])
        case np.floating():
            return float(str(value))  # float32's 0.1 is 0.1, and not 0.10000000149
        case np.generic():
            return plain(value.item())
        case None | bool():
            return value
        case int() | float() | str():
            return next(kind(value) for kind in (int, float, str) if isinstance(value, kind))
        case os.PathLike():
            return os.fsdecode(value)
        case Mapping():
            # Numbers stay numbers, since they sort otherwise than their text and so hash otherwise.
            key_type = plain if all(isinstance(key, int | float) for key in value) else str
            return {key_type(plain(key)): plain(item) for key, item in value.items()}
        case Set():
            return sorted(map(plain, value), key=repr)
        case Sequence():
            return [plain(item) for item in value]
        case Namespace() | SimpleNamespace():
            return plain(vars(value))
    if (name := getattr(value, "__qualname__", None)) and "<lambda>" not in name:
        return f"{getattr(value, '__module__', '')}.{name}"
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if " at 0x" in str(value):
        raise UserError(
            f"`settings` holds {value}, which would name another folder in each process. Put a "
            "name or a number in its place."
        )
    return str(value)
