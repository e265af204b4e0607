"""Gives each run of a stack a user's optimiser, and measures what that does to the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.config.schema import Config
from repro.custom.run_optimizer import RunOptimizer
from repro.model.interface import Model
from repro.numerics import Tensors
from repro.probes.weights import grad_over_v
from repro.training.layout import Layout
from repro.training.optimizer import Optimizer, clipped, gate
from repro.training.probes import UpdateProbe, sum_chunks
from repro.training.schedule import Hyper, learning_rate
from repro.training.signals import Record


class UserOptimizer(Optimizer):
    """Steps the runs one by one, which waits for the device. Clipping and decay stay ours."""

    def __init__(
        self, configs: Sequence[Config], model: Model, params: Tensor, vocab_size: int
    ) -> None:
        self.params, self.layout, device = params, Layout.of(model), params.device
        self.measure = UpdateProbe(model, device)
        self.alive, self.state = torch.ones(len(params), 1, dtype=torch.bool, device=device), {}
        self.runs = [RunOptimizer(config, vocab_size, device) for config in configs]
        self.is_adam = all(run.is_adam for run in self.runs)
        self._change = torch.zeros_like(params)
        """What the last step added to the weights, without our decay."""
        self._lrs = [0.0] * len(configs)

    def begin_step(self, step: int) -> None:
        self._step = step

    def step(self, grads: Tensor, loss_N1: Tensor, hyper: Hyper) -> Tensors:
        norm, clip_scale, moves = gate(self.alive, grads, loss_N1, hyper)
        grads, self._hyper = grads * clip_scale, hyper
        self._change.zero_()
        for at in moves.flatten().nonzero().flatten().tolist():
            run, lr = self.runs[at], learning_rate(self.runs[at].config, self._step)
            weights, changes = (self.layout.views(x[at]) for x in (self.params, self._change))
            run.step(self._step, lr, weights, self.layout.views(grads[at]))
            self._lrs[at] = lr
            for names, ratio in zip(run.group_names, run.lr_ratios, strict=True):
                decay = _decay(run, lr, ratio)
                for name in (name for name in names if run.weights[name].requires_grad):
                    torch.sub(run.weights[name], weights[name], out=changes[name])
                    weights[name].copy_(run.weights[name].sub(weights[name], alpha=decay))
        ratios = sum_chunks(self._grad_over_v(grads)) if self.is_adam else None
        return self.measure.step_signals(norm, self._update().square().sum(1, keepdim=True), ratios)

    def probe(self, grads: Tensor) -> Tensors:
        grads, of_adam = clipped(grads, self._hyper), None
        if self.is_adam:
            eps = grads.new_tensor([[run.groups[0]["eps"]] for run in self.runs])
            of_adam = self._grad_over_v(grads), eps
        return self.measure.layer_signals(self.params, grads, self._update(), self._change, of_adam)

    def label(self, run: int, signals: Record) -> Record:
        return self.measure.name_matrices(signals)

    def moments(self) -> list[Tensor]:
        states = (each.state for run in self.runs for each in run.optimizers)
        return [
            value
            for state in states
            for weight, own in state.items()
            for value in (own.values() if isinstance(own, dict) else ())
            if isinstance(value, Tensor)
            and value.dtype == weight.dtype
            and value.shape == weight.shape
        ]

    def export(self, run: int) -> Tensors:
        return self.runs[run].export()

    def restore(self, run: int, saved: Mapping[str, Any]) -> None:
        self.runs[run].restore(saved)

    def _update(self) -> Tensor:
        """Returns the last change over each weight's LR, or 0 where that was 0."""
        update = torch.zeros_like(self._change)
        for at, run in enumerate(self.runs):
            for names, ratio in zip(run.group_names, run.lr_ratios, strict=True):
                for name in names if (lr := self._lrs[at] * ratio) else ():
                    where = self.layout.slices[name]
                    update[at, where] = self._change[at, where] / lr
        return update

    def _grad_over_v(self, grads: Tensor) -> Tensor:
        ratios = torch.zeros_like(grads)
        for at, run in enumerate(self.runs):
            states = {w: s for each in run.optimizers for w, s in each.state.items() if s}
            for group, names in zip(run.groups, run.group_names, strict=True):
                for name in (name for name in names if run.weights[name] in states):
                    state, where = states[run.weights[name]], self.layout.slices[name]
                    bias = 1 - group["betas"][1] ** state["step"]
                    second = state["exp_avg_sq"].flatten() / bias
                    ratios[at, where] = grad_over_v(grads[at, where], second)
        return ratios


def _decay(run: RunOptimizer, lr: float, ratio: float) -> float:
    """Returns the share of a weight that our decay takes in this step."""
    optim = run.config.optim
    if run.decays_itself:
        return 0.0
    return optim.weight_decay * (lr * ratio if optim.decay == "coupled" else lr / optim.lr)
