"""Sees which experts a model's routers choose.

Their logits do not tell: they hold neither how many a token takes, nor any bias or grouping.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from repro.probes.routers import Routed

TOP_ONE = ("argmax", "max")


class Choices(TorchFunctionMode):
    """Notes each `topk`, `argmax` and `max` over a last axis. Runs under vmap."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[str, int, Tensor]] = []
        """Each call's name, its number of options, and its choices as [rows, k]."""
        self.all_seen = False
        """Whether `match` found the choice of every router."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note(getattr(func, "__name__", ""), args, kwargs or {}, result)
        return result

    def note(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if name != "topk" and name not in TOP_ONE:
            return
        scores, place = args[0] if args else kwargs["input"], 2 if name == "topk" else 1
        dim = args[place] if len(args) > place else kwargs.get("dim", -1 if place == 2 else None)
        if isinstance(dim, int) and dim in (-1, scores.ndim - 1) and scores.ndim > 1:
            chosen = result if name == "argmax" else result[1]
            k = chosen.shape[-1] if name == "topk" else 1
            if chosen.numel():
                self._calls.append((name, scores.shape[-1], chosen.reshape(-1, k)))

    def were_chosen_from(self, logits: Tensor) -> bool:
        return any((len(x), options) == logits.shape for _, options, x in self._calls)

    def match(self, router_logits: Sequence[Tensor]) -> list[Routed]:
        """Pairs each router with its choices, and forgets the calls.

        A router whose choice was not seen gets each token's highest logit.
        """
        calls = self._calls
        matched: dict[int, Tensor] = {}
        for shape in {logits.shape for logits in router_logits}:
            places = [i for i, logits in enumerate(router_logits) if logits.shape == shape]
            fitting = [(name, x) for name, options, x in calls if (len(x), options) == shape]
            seen = [x for name, x in fitting if name == "topk"] or [x for _, x in fitting]
            own = _first_choices([router_logits[i] for i in places], seen)
            matched |= dict(zip(places, own, strict=False))
        self.all_seen = len(matched) == len(router_logits)
        routed = [
            (logits.detach(), matched[i] if i in matched else logits.argmax(-1, keepdim=True))
            for i, logits in enumerate(router_logits)
        ]
        self._calls = []
        return routed


def _first_choices(logits: list[Tensor], seen: list[Tensor]) -> list[Tensor]:
    """Picks each router's call, where a balancing loss has repeated them.

    It does so after all the layers or within each. The right reading chooses the higher logits.
    """
    if not seen or len(seen) % len(logits):
        return []
    after, within = seen[: len(logits)], seen[:: len(seen) // len(logits)]
    if [x.shape for x in after] != [x.shape for x in within]:
        return within if len({x.shape for x in within}) == 1 else after

    def fit(choices: list[Tensor]) -> Tensor:
        each = [
            x.detach().gather(1, c).float().mean() for x, c in zip(logits, choices, strict=True)
        ]
        return torch.stack(each).sum()

    is_within = fit(within) > fit(after)
    return [torch.where(is_within, one, other) for one, other in zip(within, after, strict=True)]
