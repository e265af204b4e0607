"""What the step needs of a model. Our GPT and a user's model both provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from repro.model.attention import Kernel, eager
from repro.numerics import Tensors

EachRun = Callable[..., Any]
"""`each_run(function, module, x, ...)` gives `function(module, x, ...)` for every run.

A stack passes one that supplies each run's weights, so `x` and the result have a leading run axis.
"""


def one_run(function: Callable[..., Any], module: nn.Module, *inputs: Any) -> Any:
    """The EachRun of an ordinary model, which holds its own weights."""
    return function(module, *inputs)


@dataclass(frozen=True)
class ModelParts:
    """A model's parts, as names of its parameters. Tied tensors have one name."""

    blocks: Sequence[Sequence[str]]
    """Each block's matrices."""
    embeddings: Sequence[str]
    head: str | None
    """[vocabulary, width], if it is known."""
    qk: Sequence[str]
    """The matrices that make queries and keys."""
    vo: Sequence[str]
    """The attention's other matrices."""
    gains: Sequence[str]
    casts: Sequence[str] = ()
    """The weights that mixed precision rounds before the forward pass."""

    @property
    def block_matrices(self) -> list[str]:
        return list(dict.fromkeys(name for block in self.blocks for name in block))

    @property
    def lr_groups(self) -> dict[str, Sequence[str]]:
        """Returns the weights that each `optim.<group>_lr_factor` acts on. No groups overlap."""
        attention = {*self.qk, *self.vo}
        return {
            "qk": self.qk,
            "vo": self.vo,
            "mlp": [name for name in self.block_matrices if name not in attention],
            "gain": self.gains,
            "embedding": self.embeddings,
            "head": [self.head] if self.head and self.head not in self.embeddings else [],
        }


class Model(nn.Module, ABC):
    """A language model whose weights a stack can supply from outside."""

    returns_logits = False
    """Otherwise the loss applies the head, so that it need not hold all logits at once."""
    has_after_step = False

    @abstractmethod
    def forward(
        self, tokens_BT: Tensor, kernel: Kernel = eager, each_run: EachRun = one_run
    ) -> tuple[Tensor, Tensors]:
        """Returns the head's input or the logits, and any signals by name."""

    @abstractmethod
    def parts(self) -> ModelParts: ...

    @abstractmethod
    def probe(self, weights: Tensors, tokens_BT: Tensor, output_cap: float | None) -> Tensors:
        """Measures a forward pass of each run. The weights and the results are [N, ...]."""

    @abstractmethod
    def become_template(self, device: torch.device) -> None:
        """Prepares to run on that device, with every weight supplied by a stack."""

    def initialise(self, seed: int) -> None:
        """Draws the weights that the modules did not draw when they were built."""

    def gradient(
        self, objective: Tensor, params: Tensor, weights: Callable[[], Tensors], tokens_BT: Tensor
    ) -> Tensor:
        """Runs the backward pass. The last two are for a model that repeats its forward pass."""
        return torch.autograd.grad(objective, params)[0]

    def after_step(self, max_logit_LH: Tensor) -> Tensors:
        """Returns new values, by name, for the tensors that change outside the optimiser."""
        return {}


class Call(nn.Module):
    """Lets `functional_call`, which reaches only `forward`, call any function of a module."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, function: Callable[..., Any], *inputs: Any) -> Any:
        return function(self.part, *inputs)


def call_with(
    weights: Tensors, function: Callable[..., Any], model: nn.Module, *inputs: Any
) -> Any:
    """Computes `function(model, *inputs)`, with these weights in place of the model's own."""
    renamed = {f"part.{name}": tensor for name, tensor in weights.items()}
    return functional_call(Call(model), renamed, (function, *inputs))


def vector_gains(model: nn.Module) -> list[str]:
    """Returns every parameter that is neither a matrix nor a bias."""
    return [n for n, w in model.named_parameters() if w.ndim < 2 and not n.endswith("bias")]
