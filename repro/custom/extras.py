"""What a user's model or Block may give beside its output: a loss, scalars and router logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from repro.errors import UserError
from repro.numerics import upcast

AUX_LOSS, ROUTER_Z, SCALARS = "aux_loss", "router_z", "scalars/"
NAMES = (AUX_LOSS, "scalars", "router_logits")


def is_extra(signal: str) -> bool:
    return signal in (AUX_LOSS, ROUTER_Z) or signal.startswith(SCALARS)


class SameExtras:
    """Checks that a model gives the same extras at every step."""

    def __init__(self) -> None:
        self._names: list[str] | None = None

    def check(self, signals: Mapping[str, Tensor]) -> None:
        names = sorted(filter(is_extra, signals))
        if self._names not in (None, names):
            raise UserError(
                f"The model gave {names}, but {self._names} before. Give the same aux_loss, "
                "scalars and router_logits at every step."
            )
        self._names = names


def field_of(given: Any, name: str) -> Any:
    is_key = isinstance(given, Mapping) and name in given
    return given[name] if is_key else getattr(given, name, None)


@dataclass
class Extras:
    """The checked extras of one forward pass, or of one block's."""

    aux_loss: Tensor | None
    scalars: dict[str, Tensor]
    router_logits: list[Tensor]
    """[tokens, experts] for each router."""

    def signals(self) -> dict[str, Tensor]:
        """Returns the numbers that a step logs. The objective takes AUX_LOSS and ROUTER_Z."""
        found = {SCALARS + name: value for name, value in self.scalars.items()}
        if self.aux_loss is not None:
            found[AUX_LOSS] = self.aux_loss
        if self.router_logits:
            each = [upcast(logits).logsumexp(-1).square().mean() for logits in self.router_logits]
            found[ROUTER_Z] = torch.stack(each).mean()
        return found


def read_extras(given: Any, output_BTC: Tensor) -> Extras:
    """Checks a dictionary or an object with any of NAMES, which came with that output."""
    is_mapping = isinstance(given, Mapping)
    if any(key not in NAMES for key in given) if is_mapping else not _has_a_name(given):
        raise UserError(
            f"A Block's third output must be a dictionary with any of {', '.join(NAMES)}, but is "
            f"{list(given) if is_mapping else 'a ' + type(given).__name__}."
        )

    def number(value: Any, name: str) -> Tensor:
        if isinstance(value, Tensor) and value.numel() == 1:
            return value.reshape(()).float().to(output_BTC.device)
        if isinstance(value, int | float):
            return torch.full((), float(value), device=output_BTC.device)
        found = f"of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value)
        raise UserError(f"{name} must be one number, but is {found}. Take its mean or its sum.")

    aux_loss, scalars = field_of(given, AUX_LOSS), field_of(given, "scalars")
    if not (scalars is None or isinstance(scalars, Mapping)):
        raise UserError(f"scalars must be a dictionary of numbers, but is {type(scalars)}.")
    return Extras(
        None if aux_loss is None else number(aux_loss, AUX_LOSS),
        {str(k): number(v, f"scalars[{k!r}]").detach() for k, v in (scalars or {}).items()},
        routers_of(given, output_BTC.shape[0] * output_BTC.shape[1]),
    )


def _has_a_name(given: Any) -> bool:
    return given is None or any(hasattr(given, name) for name in NAMES)


def routers_of(given: Any, tokens: int) -> list[Tensor]:
    """Returns an output's `router_logits` as [tokens, experts] for each router."""
    logits = field_of(given, "router_logits")
    if isinstance(logits, Tensor) and logits.ndim > 1 and not logits[..., 0].numel() % tokens:
        return list(logits.reshape(-1, tokens, logits.shape[-1]).unbind())
    each = [x for x in (logits if isinstance(logits, tuple | list) else [logits]) if x is not None]
    if not all(isinstance(x, Tensor) and x.ndim > 1 for x in each):
        raise UserError("router_logits must hold a tensor of [tokens, experts] for each router.")
    return [x.flatten(0, -2) for x in each]


def join_signals(by_layer: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Joins blocks' signals. Their losses add up, and each scalar is named by its layer."""
    joined = {
        f"{name}/L{layer}": value
        for layer, signals in enumerate(by_layer)
        for name, value in signals.items()
        if name.startswith(SCALARS)
    }
    for name, join in ((AUX_LOSS, torch.sum), (ROUTER_Z, torch.mean)):
        if each := [signals[name] for signals in by_layer if name in signals]:
            joined[name] = join(torch.stack(each), 0)
    return joined
