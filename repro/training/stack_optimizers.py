"""Gives each run of a stack a user's optimiser, and measures what that does to the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from repro.config.schema import Config
from repro.probes.weights import TINY
from repro.training.layout import ALIGNMENT
from repro.training.optimizer import Optimizer, State, gate
from repro.training.schedule import Hyper, learning_rate
from repro.training.user_optimizer import RunOptimizer


class StackOptimizers:
    """Takes the place of our Optimizer's update. Clipping and weight decay stay ours."""

    def __init__(self, configs: Sequence[Config], vocab_size: int, ours: Optimizer) -> None:
        self.ours, self.layout = ours, ours.layout
        self.runs = [RunOptimizer(config, vocab_size, ours.device) for config in configs]
        self.is_adam = all(run.is_adam for run in self.runs)
        self._change = torch.zeros(len(configs), self.layout.length, device=ours.device)
        """What the last step added to the weights, without our decay."""
        self._lrs = [0.0] * len(configs)

    @torch.no_grad()
    def step(
        self, number: int, state: State, grads: Tensor, loss_N1: Tensor, hyper: Hyper
    ) -> Tensor:
        """Updates `state` in place, and returns STEP_SIGNALS as [N, 6]. It waits for the device."""
        norm, scale, moves = gate(state.alive, grads, loss_N1, hyper)
        grads = grads * scale
        self._change.zero_()
        for at in moves.flatten().nonzero().flatten().tolist():
            run, lr = self.runs[at], learning_rate(self.runs[at].config, number)
            weights, changes = (self.layout.views(x[at]) for x in (state.params, self._change))
            run.step(number, lr, weights, self.layout.views(grads[at]))
            self._lrs[at] = lr
            for names, ratio in zip(run.group_names, run.lr_ratios, strict=True):
                decay = _decay(run, lr, ratio)
                for name in (name for name in names if run.weights[name].requires_grad):
                    torch.sub(run.weights[name], weights[name], out=changes[name])
                    weights[name].copy_(run.weights[name].sub(weights[name], alpha=decay))

        count, update = self.ours.trained_count, self._update()
        signals = [loss_N1, norm, (update.square().sum(1, keepdim=True) / count).sqrt()]
        if not self.is_adam:
            return torch.cat([*signals, norm.new_zeros(len(norm), 3)], 1)
        sums = self._grad_over_v(grads).unflatten(1, (-1, ALIGNMENT)).sum(2)
        return torch.cat([*signals, sums.sum(1, keepdim=True) / count, self.ours.stalest(sums)], 1)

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
                    second = state["exp_avg_sq"].flatten() / (
                        1 - group["betas"][1] ** state["step"]
                    )
                    ratios[at, where] = grads[at, where].square() / (second + TINY)
        return ratios

    def layer_signals(self, state: State, grads: Tensor) -> dict[str, Tensor]:
        """Returns what `Optimizer.layer_signals` does, from the clipped gradients."""
        of_adam = None
        if self.is_adam:
            eps = grads.new_tensor([[run.groups[0]["eps"]] for run in self.runs])
            of_adam = self._grad_over_v(grads), eps
        return self.ours.measure(state.params, grads, self._update(), self._change, of_adam)


def _decay(run: RunOptimizer, lr: float, ratio: float) -> float:
    """Returns the share of a weight that our decay takes in this step."""
    optim = run.config.optim
    if run.decays_itself:
        return 0.0
    return optim.weight_decay * (lr * ratio if optim.decay == "coupled" else lr / optim.lr)
