"""Recognises eager attention, which is written as matmuls and a softmax.

It follows a product of two batched tensors through scaling, a tanh cap and masks to a softmax. Any
other operation on the way ends the trail, so nothing is guessed.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from repro.tracer.calls import HIDDEN_BELOW, Call, with_mask

PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
SOFTMAXES = ("softmax", "special_softmax")
SAME_VALUES = ("to", "float", "type", "type_as", "contiguous", "clone", "half", "bfloat16")
RESHAPES = ("view", "reshape")
# Relative positions take products of their own between q.k and the softmax.
MAX_PRODUCTS = 4
NO_TRAIL = None, None


@dataclass(frozen=True)
class Scores:
    """A tensor that holds factor x f(scale x q.k) + bias, where f is tanh if `squashed`."""

    query: Tensor
    key: Tensor
    shape: torch.Size
    """[batch, head, query, key], if it ever took that form."""
    scale: float = 1.0
    factor: float = 1.0
    squashed: bool = False
    bias: Tensor | None = None
    """Broadcasts to the tensor that holds the scores now."""

    def times(self, number: float) -> "Scores":
        bias = None if self.bias is None else self.bias * number
        return replace(self, factor=self.factor * number, bias=bias)

    def masked(self, mask: Tensor) -> "Scores":
        bias = torch.zeros((), device=self.query.device) if self.bias is None else self.bias
        return replace(self, bias=with_mask(bias, mask.detach()))

    def as_call(self, held_as: torch.Size) -> Call:
        query, key = self.query, self.key
        if query.ndim < len(self.shape):
            query, key = (x.reshape(*self.shape[:-2], *x.shape[-2:]) for x in (query, key))
        mask = None if self.bias is None else self.bias.expand(held_as).reshape(self.shape)
        cap = self.factor if self.squashed else None
        return Call(query, key, self.scale * self.factor, mask, cap=cap)


@dataclass(frozen=True)
class Trail:
    """A tensor that holds a product, which may yet turn out to be attention."""

    tensor: Callable[[], Tensor | None]
    """A weak reference, so that following the scores keeps no copy of them alive."""
    scores: Scores
    held_as: torch.Size
    """Its shape, without any column for a sink."""


class Trails:
    """Follows the latest products through the operations after them.

    A model may go on from any tensor on the way, as when it keeps a copy of the scores.
    """

    def __init__(self) -> None:
        self._open: list[Trail] = []

    def follow(self, name: str, args: tuple[Any, ...], kwargs: Any, result: Any) -> Call | None:
        """Takes each torch function's call. Returns the attention once its softmax is reached."""
        if name == "setitem":
            self._forget(args[0])
        if not isinstance(result, Tensor) or result.ndim < 3:
            return None
        if name in PRODUCTS:
            if scores := _product(name, args, kwargs, result):
                self._add(result, scores, result.shape)
            return None
        operands = args[0] if name == "cat" and args else (*args, *kwargs.values())
        tensors = (x for x in operands if isinstance(x, Tensor))
        held, trail = next(
            ((x, t) for x in tensors for t in self._open if x is t.tensor()), NO_TRAIL
        )
        if held is None or trail is None:
            return None
        if name in SOFTMAXES:
            self._open = []
            return trail.scores.as_call(trail.held_as) if over_last_axis(args, kwargs) else None
        if name == "cat":
            # A column for a sink takes weight away, and leaves the shares of the keys as they are.
            if operands[0] is held and result.shape == (*held.shape[:-1], held.shape[-1] + 1):
                self._add(result, trail.scores, trail.held_as)
            return None
        scores = _after(trail.scores, name, args, kwargs, held, result)
        if result is held and scores is not trail.scores:
            self._forget(held)
        if scores:
            self._add(result, scores, result.shape if name in RESHAPES else trail.held_as)
        return None

    def _add(self, tensor: Tensor, scores: Scores, held_as: torch.Size) -> None:
        alive = [trail for trail in self._open if trail.tensor() is not None]
        alive.append(Trail(weakref.ref(tensor), scores, held_as))
        latest = [*dict.fromkeys(id(trail.scores.query) for trail in alive)][-MAX_PRODUCTS:]
        self._open = [trail for trail in alive if id(trail.scores.query) in latest]

    def _forget(self, changed: Tensor) -> None:
        """Ends the trails of a tensor that was changed in place, and of its views."""
        self._open = [
            trail
            for trail in self._open
            if (held := trail.tensor()) is not None
            and held.untyped_storage() is not changed.untyped_storage()
        ]


def over_last_axis(args: tuple[Any, ...], kwargs: Any) -> bool:
    """Tells from a softmax's arguments whether it runs over the last axis."""
    axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    return bool(args) and axis in (-1, args[0].ndim - 1)


def _product(name: str, args: tuple[Any, ...], kwargs: Any, result: Tensor) -> Scores | None:
    if name == "einsum":
        return _einsum(args[0], args[1] if len(args) == 2 else args[1:], result)
    left, right = [*args, *(kwargs[k] for k in ("batch1", "batch2") if k in kwargs)][-2:]
    if min(left.ndim, right.ndim) < 3:
        return None
    scores = Scores(left.detach(), right.detach().mT, result.shape, kwargs.get("alpha", 1.0))
    beta = kwargs.get("beta", 1.0)
    return scores.masked(beta * args[0]) if name == "baddbmm" and beta else scores


def _einsum(equation: str, operands: Any, result: Tensor) -> Scores | None:
    inputs, _, output = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not output:
        return None
    summed = "".join(set(inputs) - set(output) - {",", "."})
    sides = output[:-2] + output[-2] + summed, output[:-2] + output[-1] + summed
    specs = inputs.split(",")
    if len(summed) != 1 or [sorted(s) for s in specs] != [sorted(s) for s in sides]:
        return None
    query, key = (
        torch.einsum(f"{spec}->{side}", x.detach())
        for spec, side, x in zip(specs, sides, operands, strict=True)
    )
    return Scores(query, key, result.shape)


def _after(
    scores: Scores, name: str, args: tuple[Any, ...], kwargs: Any, held: Tensor, result: Tensor
) -> Scores | None:
    if name in SAME_VALUES:
        return scores if args[0] is held else None
    if name in RESHAPES and result.shape[-2:] == held.shape[-2:]:
        bias = None if scores.bias is None else scores.bias.expand(held.shape).reshape(result.shape)
        return replace(scores, bias=bias, shape=max(scores.shape, result.shape, key=len))
    if result.shape != held.shape or "alpha" in kwargs:
        return None
    others = [x for x in (*args, *kwargs.values()) if x is not held]
    first = bool(args) and args[0] is held
    match name, others:
        case "tanh", [] if not scores.squashed and scores.bias is None:
            return replace(scores, scale=scores.scale * scores.factor, factor=1.0, squashed=True)
        case "mul" | "rmul", [x] if _number(x) > 0:
            return scores.times(_number(x))
        case "div" | "truediv", [x] if first and _number(x) > 0:
            return scores.times(1 / _number(x))
        case "add" | "iadd", [Tensor() as x] if x.is_floating_point():
            return scores.masked(x)
        case "sub", [Tensor() as x] if first and x.shape[-1:] == (1,):
            return scores  # each row's maximum, which a softmax does not notice
        case "masked_fill", [Tensor() as hidden, x] if _number(x) <= HIDDEN_BELOW:
            return scores.masked(~hidden.bool())
        case "where", [Tensor() as condition, x] if _number(x) <= HIDDEN_BELOW:
            return scores.masked(~condition if args[-1] is held else condition)
        case (("max" | "maximum"), [x]) if _number(x) <= HIDDEN_BELOW:
            return scores  # a floor under the masks
    return None


def _number(value: Any) -> float:
    """Returns a scalar as a float, or NaN for a tensor of several values."""
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else math.nan
    return float(value) if isinstance(value, int | float) else math.nan
