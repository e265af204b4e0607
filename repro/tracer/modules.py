"""Finds the blocks and the routers of any model, and measures what they return."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from repro.numerics import Tensors, upcast
from repro.probes.activations import residual_signals

ROUTER_NAMES = ("router", "gate")


def find_blocks(model: nn.Module, ends: Collection[Tensor | None]) -> list[nn.Module]:
    """Returns the members of its largest list of modules, if that holds most of its matrices.

    `ends` are its embeddings and its head, which do not count.
    """
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
    left_out = set(map(id, ends))

    def size(module: nn.Module) -> int:
        return sum(w.numel() for w in module.parameters() if w.ndim > 1 and id(w) not in left_out)

    largest = max(lists, key=size, default=None)
    # The layers of one MLP are no list of blocks.
    if largest is None or size(largest) < 0.8 * size(model):
        return []
    return [member for member in largest.children() if size(member)]


@contextmanager
def on_outputs(take: Callable[[nn.Module, Any], None]) -> Iterator[None]:
    """Shows what every module returns. A hook on a module itself would be pickled with it."""
    hook = register_module_forward_hook(lambda module, _, output: take(module, output))
    with hook, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        yield


class Outputs:
    """Keeps the size of the residual stream after each block, and the routers' logits."""

    def __init__(self, model: object, pool: bool) -> None:
        named = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
        tables = [m.weight for m in named.values() if isinstance(m, nn.Embedding)]
        head = [m.weight for m in named.values() if isinstance(m, nn.Linear)][-1:]
        self._blocks = set(map(id, find_blocks(named[""], tables + head) if named else ()))
        self._routers = {id(m) for n, m in named.items() if n.split(".")[-1] in ROUTER_NAMES}
        self._pool = pool
        self._calls: dict[int, list[tuple[Tensor, int, Tensor]]] = {}
        self.router_logits: dict[int, Tensor] = {}
        """Of the modules that are named as routers are, as [tokens, experts]."""

    @torch.no_grad()
    def take(self, module: nn.Module, output: Any, mask_BT: Tensor | None) -> None:
        if id(module) not in self._blocks and id(module) not in self._routers:
            return
        x = output[0] if isinstance(output, tuple | list) and output else output
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1):
            return
        if mask_BT is not None and mask_BT.shape == x.shape[:2] and id(module) in self._blocks:
            x = x[mask_BT.to(x.device).bool()]
        x_MC = x.detach().flatten(0, -2)
        if id(module) in self._routers:
            self.router_logits[id(module)] = x_MC
        elif len(x_MC):
            calls = self._calls.setdefault(id(module), [])
            sums = upcast(x_MC).square().sum(0), len(x_MC), upcast(x_MC.abs().max())
            calls[:] = [*calls, sums] if self._pool else [sums]

    def stream(self) -> Tensors:
        """Returns each statistic as [layer]."""
        layers = []
        for calls in self._calls.values():
            squares_C, tokens, largest = zip(*calls, strict=True)
            power_C = torch.stack(squares_C).sum(0) / sum(tokens)
            layers.append(residual_signals(power_C, torch.stack(largest).max()))
        names = layers[0] if layers else ()
        return {name: torch.stack([x[name].to(layers[0][name]) for x in layers]) for name in names}
