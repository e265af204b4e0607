"""Clips the gradient and updates the weights, over flat [N, P] tensors. No sum crosses runs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.config.schema import Config
from repro.model.interface import Model
from repro.numerics import Tensors
from repro.probes.weights import adam_step
from repro.training.layout import Layout
from repro.training.probes import UpdateProbe, sum_chunks
from repro.training.schedule import Hyper
from repro.training.signals import Record
from repro.training.update_rules import UpdateRule


class Optimizer(ABC):
    """Updates the weights of a stack in place, each run with its own hyperparameters."""

    alive: Tensor
    """[N, 1]. A run whose loss or gradient is not finite keeps its last weights for good."""
    state: Tensors
    """What a step changes in place beside the weights, as [N, ...]."""
    loss_scale: Tensor | float = 1.0
    """Multiplies each run's objective, and so the gradients that `step` gets."""

    def begin_step(self, step: int) -> None:  # noqa: B027
        """Takes the number of the coming step."""

    @abstractmethod
    def step(self, grads: Tensor, loss_N1: Tensor, hyper: Hyper) -> Tensors:
        """Updates the weights, and returns the step's signals as [N]."""

    @abstractmethod
    def probe(self, grads: Tensor) -> Tensors:
        """Measures the last step for each block and matrix, given its gradients again."""

    @abstractmethod
    def label(self, run: int, signals: Record) -> Record:
        """Turns one run's signals, from `step` or `probe`, into what its log holds."""

    def moments(self) -> list[Tensor]:
        """Returns the state that has a number for each weight."""
        return list(self.state.values())

    def export(self, run: int) -> Tensors:
        return {name: tensor[run] for name, tensor in self.state.items()}

    def restore(self, run: int, saved: Mapping[str, Any]) -> None:
        for name, tensor in self.state.items():
            tensor[run] = torch.as_tensor(saved[name])


class Wrapper(Optimizer):
    """Adds something to another optimiser's `step`, with any state of its `own`."""

    def __init__(self, inner: Optimizer, own: Tensors) -> None:
        self.inner, self.own, self.alive, self.state = inner, own, inner.alive, inner.state | own

    def begin_step(self, step: int) -> None:
        self.inner.begin_step(step)

    def probe(self, grads: Tensor) -> Tensors:
        return self.inner.probe(grads)

    def label(self, run: int, signals: Record) -> Record:
        return self.inner.label(run, signals)

    def moments(self) -> list[Tensor]:
        return self.inner.moments()

    def export(self, run: int) -> Tensors:
        return self.inner.export(run) | {name: x[run] for name, x in self.own.items()}

    def restore(self, run: int, saved: Mapping[str, Any]) -> None:
        self.inner.restore(run, saved)
        # The run may have been saved in a stack without this wrapper.
        for name in self.own.keys() & saved.keys():
            self.own[name][run] = torch.as_tensor(saved[name])


class AdamW(Optimizer):
    """AdamW, in which an UpdateRule such as Muon can move the blocks' matrices otherwise."""

    def __init__(
        self,
        configs: Sequence[Config],
        model: Model,
        params: Tensor,
        rule: UpdateRule | None = None,
    ) -> None:
        config, parts, device = configs[0], model.parts(), params.device
        self.params, self.layout = params, Layout.of(model)
        self.rule, self.measure = rule or UpdateRule(config.optim), UpdateProbe(model, device)
        self.alive = torch.ones(len(params), 1, dtype=torch.bool, device=device)
        self.state = {name: torch.zeros_like(params) for name in ("first_moment", "second_moment")}

        def mask(names: Sequence[str]) -> Tensor:
            return self.layout.mask(names, device)

        self.is_trained = ~mask(self.layout.frozen) if self.layout.frozen else None
        self.rule_names = parts.block_matrices if type(self.rule) is not UpdateRule else []
        self.follows_rule = mask(self.rule_names) if self.rule_names else None
        self.mup_factors: Tensor | None = None
        if base_width := config.optim.mup_base_width:
            ratio = base_width / config.model.width
            of_head = torch.where(mask([parts.head] if parts.head else []), ratio, 1.0)
            of_blocks = self.rule.mup_factor(ratio)
            self.mup_factors = torch.where(mask(parts.block_matrices), of_blocks, of_head)
        self.group_factors: Tensor | None = None
        for group, names in parts.lr_groups.items():
            column = [[own.optim.lr_factor(group)] for own in configs]
            if any(value != [1] for value in column):
                others = 1.0 if self.group_factors is None else self.group_factors
                self.group_factors = torch.where(mask(names), params.new_tensor(column), others)

        self._gate, self._move = gate, AdamW.move
        if config.run.compile and not self.rule_names:
            # Compiled together, each run's scalars would be worked out again for every weight.
            # On the CPU one program serves every size. A GPU's is tuned to its size.
            self._gate = torch.compile(gate, dynamic=device.type == "cpu")
            self._move = torch.compile(AdamW.move, dynamic=device.type == "cpu")

    def step(self, grads: Tensor, loss_N1: Tensor, hyper: Hyper) -> Tensors:
        self._last = hyper, self.lr_factors(grads, hyper)
        norm, clip_scale, moves = self._gate(self.alive, grads, loss_N1, hyper)
        # A skipped step leaves the moments as they are too.
        hyper = hyper._replace(
            beta1_complement=hyper.beta1_complement * hyper.taken,
            beta2_complement=hyper.beta2_complement * hyper.taken,
        )
        squares, ratio_sums = self._move(self, grads, clip_scale, moves, hyper, self._last[1])
        return self.measure.step_signals(norm, squares * hyper.taken, ratio_sums)

    def move(
        self, grads: Tensor, clip_scale: Tensor, moves: Tensor, hyper: Hyper, factors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Moves the weights. Returns the update's sum of squares, and sums of `grad_over_v`."""
        grads, weight = grads * clip_scale, hyper.beta1_complement
        if self.follows_rule is not None and self.rule.momentum is not None:
            weight = torch.where(self.follows_rule, (1 - self.rule.momentum) * hyper.taken, weight)
        first = self.state["first_moment"].lerp(grads, weight)
        second = self.state["second_moment"].lerp(grads * grads, hyper.beta2_complement)
        update, grad_over_v = self._update(grads, first, second, hyper)
        lr = self._lr(hyper, factors)
        decay = hyper.independent_decay + lr * hyper.coupled_decay
        moved = self.params - (decay * self.params + lr * update)
        is_moved = moves > 0 if self.is_trained is None else (moves > 0) & self.is_trained
        self.params.copy_(torch.where(is_moved, moved, self.params))
        self.state["first_moment"].copy_(first)
        self.state["second_moment"].copy_(second)
        return (update * update).sum(1, keepdim=True), sum_chunks(grad_over_v)

    def _update(
        self, grads: Tensor, first: Tensor, second: Tensor, hyper: Hyper
    ) -> tuple[Tensor, Tensor]:
        """Returns the step before the LR, and the squared gradient over the second moment."""
        update, grad_over_v = adam_step(grads, first, second, hyper.bias1, hyper.bias2, hyper.eps)
        for name in self.rule_names:
            where, shape = self.layout.slices[name], self.layout.shapes[name][-2:]
            matrices = (x[:, where].reshape(-1, *shape) for x in (grads, first, update))
            update[:, where] = self.rule.direction(*matrices).reshape(len(update), -1)
        return update, grad_over_v

    def lr_factors(self, grads: Tensor, hyper: Hyper) -> Tensor | None:
        """Returns what this step multiplies each weight's LR by, as [N, P]. None stands for 1."""
        return self.group_factors

    def _lr(self, hyper: Hyper, factors: Tensor | None) -> Tensor:
        lr = hyper.lr if self.mup_factors is None else hyper.lr * self.mup_factors
        return lr if factors is None else lr * factors

    def probe(self, grads: Tensor) -> Tensors:
        hyper, factors = self._last
        grads, moments = clipped(grads, hyper), self.state
        update, ratio = self._update(
            grads, moments["first_moment"], moments["second_moment"], hyper
        )
        change = update * (self._lr(hyper, factors) * hyper.taken)
        return self.measure.layer_signals(self.params, grads, update, change, (ratio, hyper.eps))

    def label(self, run: int, signals: Record) -> Record:
        return self.measure.name_matrices(signals)


def gate(
    alive: Tensor, grads: Tensor, loss_N1: Tensor, hyper: Hyper
) -> tuple[Tensor, Tensor, Tensor]:
    """Updates `alive`. Returns each run's gradient norm, clipping factor, and 1 if it moves."""
    norm = gradient_norm(grads, hyper)
    alive.logical_and_(loss_N1.isfinite() & norm.isfinite())
    return norm, _clip_scale(norm, hyper), alive * hyper.taken


def clipped(grads: Tensor, hyper: Hyper) -> Tensor:
    return grads * _clip_scale(gradient_norm(grads, hyper), hyper)


def gradient_norm(grads: Tensor, hyper: Hyper) -> Tensor:
    return (grads * grads).sum(1, keepdim=True).sqrt() * hyper.grad_scale


def _clip_scale(norm: Tensor, hyper: Hyper) -> Tensor:
    return hyper.grad_scale * (hyper.clip / (norm + 1e-6)).clamp(max=1.0)
