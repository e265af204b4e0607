"""Clips the gradient and updates the weights, over flat [N, P] tensors. No reduction crosses runs.

An UpdateRule says how the blocks' matrices move. All other weights follow AdamW.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from repro.config.schema import Config, OptimConfig
from repro.config.user_code import load
from repro.model.interface import Model
from repro.probes.weights import adam_step, relative_step
from repro.training.layout import ALIGNMENT, Layout
from repro.training.schedule import Hyper

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
ADAMW_UPDATE_RMS = 0.2

# The last is a place in `Optimizer.matrices`.
STEP_SIGNALS = ("loss", "grad_norm", "update_rms", "grad_over_v", "max_grad_over_v", "stalest")
ADAM_SIGNALS = STEP_SIGNALS[3:]
MATRIX_SIGNALS = ("matrix_grad_over_v", "relative_step")


class UpdateRule:
    """AdamW, and the base of every rule."""

    def __init__(self, optim: OptimConfig) -> None:
        self.momentum: float | None = None
        """The decay of the matrices' first moment, if it is not beta1."""

    def direction(self, grad: Tensor, first_moment: Tensor, adam: Tensor) -> Tensor:
        """Returns a matrix's step before the LR, as [runs, rows, columns]. Runs must not mix."""
        return adam

    def mup_factor(self, base_over_width: float) -> float:
        """Returns what muParam multiplies the matrices' LR by."""
        return base_over_width


class Muon(UpdateRule):
    """Orthogonalises each matrix's momentum."""

    momentum: float

    def __init__(self, optim: OptimConfig) -> None:
        self.momentum = optim.muon_momentum

    def direction(self, grad: Tensor, first_moment: Tensor, adam: Tensor) -> Tensor:
        # Sized like an AdamW update, so that the two share one LR grid (as in Kimi K2).
        size = ADAMW_UPDATE_RMS * math.sqrt(max(grad.shape[1:]))
        return size * orthogonalise(grad.lerp(first_moment, self.momentum))

    def mup_factor(self, base_over_width: float) -> float:
        """Returns a square root, which keeps the step's spectral norm from growing with width."""
        return math.sqrt(base_over_width)


RULE_CLASSES = {"adamw": UpdateRule, "muon": Muon}


def has_user_optimizer(optim: OptimConfig) -> bool:
    """Tells whether `optim.name` is no UpdateRule, and so must make a torch.optim.Optimizer."""
    named = RULE_CLASSES.get(optim.name) or load(optim.name, "optim.name")
    return not (isinstance(named, type) and issubclass(named, UpdateRule))


def make_rule(optim: OptimConfig) -> UpdateRule:
    if has_user_optimizer(optim):
        return UpdateRule(optim)
    return (RULE_CLASSES.get(optim.name) or load(optim.name, "optim.name", UpdateRule))(optim)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Applies Muon's quintic Newton-Schulz iteration to [N, rows, columns]."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.mT if tall else x


class State(NamedTuple):
    """The weights and Adam's moments of a stack, as [N, P]."""

    params: Tensor
    first_moment: Tensor
    second_moment: Tensor
    alive: Tensor
    """[N, 1]. A run whose loss or gradient is not finite keeps its last weights for good."""


class Optimizer:
    """Updates every run of a stack at once, each with its own hyperparameters."""

    def __init__(self, config: Config, model: Model, layout: Layout, device: torch.device) -> None:
        self.layout, self.device, self.rule = layout, device, make_rule(config.optim)
        parts, parameters = model.parts(), dict(model.named_parameters())
        self.frozen = [name for name, weight in parameters.items() if not weight.requires_grad]
        self.is_trained = ~self.mask(self.frozen) if self.frozen else None
        trained = layout.count - sum(parameters[name].numel() for name in self.frozen)
        # A tensor, because a number would be compiled in.
        self.trained_count = torch.tensor(float(trained)).to(device)

        hidden, head = parts.block_matrices, [parts.head] if parts.head else []
        self.muon_names = hidden if type(self.rule) is not UpdateRule else []
        """The matrices that follow a rule other than AdamW."""
        self.is_muon = self.mask(self.muon_names) if self.muon_names else None
        self.lr_scale: Tensor | float = 1.0
        if config.optim.mup_base_width:
            ratio = config.optim.mup_base_width / config.model.width
            of_head = torch.where(self.mask(head), ratio, 1.0)
            self.lr_scale = torch.where(self.mask(hidden), self.rule.mup_factor(ratio), of_head)

        watched = {*parts.embeddings, *hidden, *head} - set(self.frozen) or set(hidden)
        self.matrices = [name for name in parameters if name in watched]
        self._matrix_sizes = torch.tensor([parameters[n].numel() for n in self.matrices]).to(device)
        in_block = [[name in block for name in self.matrices] for block in parts.blocks]
        self._in_block = torch.tensor(in_block).to(device)
        self._gate, self._move = gate, self._move_weights

    def mask(self, names: Iterable[str]) -> Tensor:
        mask = torch.zeros(self.layout.length, dtype=torch.bool)
        for name in names:
            mask[self.layout.slices[name]] = True
        return mask.to(self.device)

    def step(
        self,
        state: State,
        grads: Tensor,
        loss_N1: Tensor,
        hyper: Hyper,
        lr_factors_NP: Tensor | None = None,
    ) -> Tensor:
        """Updates `state` in place, and returns STEP_SIGNALS as [N, 6]."""
        norm, scale, moves = self._gate(state.alive, grads, loss_N1, hyper)
        # A skipped step holds the moments too. torch 2.11 cannot compile `_replace`.
        hyper = hyper._replace(
            beta1_complement=hyper.beta1_complement * hyper.taken,
            beta2_complement=hyper.beta2_complement * hyper.taken,
        )
        squares, sums = self._move(state, grads, scale, moves, hyper, lr_factors_NP)
        update_rms = (squares / self.trained_count).sqrt() * hyper.taken
        mean_grad_over_v = sums.sum(1, keepdim=True) / self.trained_count
        return torch.cat([loss_N1, norm, update_rms, mean_grad_over_v, self.stalest(sums)], dim=1)

    def compile(self) -> None:
        """Compiles the update in two parts, so that each run's scalars are worked out only once."""
        # On the CPU one program serves every size and stack width. A GPU's is tuned to its size.
        self._gate = torch.compile(self._gate, dynamic=self.device.type == "cpu")
        self._move = torch.compile(self._move, dynamic=self.device.type == "cpu")

    def _move_weights(
        self,
        state: State,
        grads: Tensor,
        scale_N1: Tensor,
        moves_N1: Tensor,
        hyper: Hyper,
        lr_factors_NP: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the update's sum of squares, and `grad_over_v` summed over each ALIGNMENT."""
        grads, weight = grads * scale_N1, hyper.beta1_complement
        if self.is_muon is not None and self.rule.momentum is not None:
            weight = torch.where(self.is_muon, (1 - self.rule.momentum) * hyper.taken, weight)
        first = state.first_moment.lerp(grads, weight)
        second = state.second_moment.lerp(grads * grads, hyper.beta2_complement)
        update, grad_over_v = self._update(
            State(state.params, first, second, state.alive), grads, hyper
        )
        lr = self._lr(hyper, lr_factors_NP)
        decay = hyper.independent_decay + lr * hyper.coupled_decay
        moved = state.params - (decay * state.params + lr * update)
        moves = moves_N1 > 0 if self.is_trained is None else (moves_N1 > 0) & self.is_trained
        state.params.copy_(torch.where(moves, moved, state.params))
        state.first_moment.copy_(first)
        state.second_moment.copy_(second)
        sums = grad_over_v.unflatten(1, (-1, ALIGNMENT)).sum(2)
        return (update * update).sum(1, keepdim=True), sums

    def _lr(self, hyper: Hyper, lr_factors_NP: Tensor | None) -> Tensor:
        lr = hyper.lr if isinstance(self.lr_scale, float) else hyper.lr * self.lr_scale
        return lr if lr_factors_NP is None else lr * lr_factors_NP

    def _update(self, state: State, grads: Tensor, hyper: Hyper) -> tuple[Tensor, Tensor]:
        """Returns the step before the LR, and the squared gradient over the second moment."""
        update, grad_over_v = adam_step(
            grads, state.first_moment, state.second_moment, hyper.bias1, hyper.bias2, hyper.eps
        )
        for name in self.muon_names:
            where, shape = self.layout.slices[name], self.layout.shapes[name][-2:]
            parts = (x[:, where].reshape(-1, *shape) for x in (grads, state.first_moment, update))
            update[:, where] = self.rule.direction(*parts).reshape(len(update), -1)
        return update, grad_over_v

    def stalest(self, staleness: Tensor) -> Tensor:
        """Returns the largest mean `grad_over_v` of any matrix, and its index, as [N, 2]."""
        sums = [staleness[:, self.layout.aligned(name)].sum(1) for name in self.matrices]
        value, index = (torch.stack(sums, 1) / self._matrix_sizes).max(1)
        return torch.stack([value, index], 1)

    def layer_signals(
        self, state: State, grads: Tensor, hyper: Hyper, lr_factors_NP: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Returns the last step's signals for blocks as [N, L], and for matrices as [N, M]."""
        grads, _ = clip(grads, hyper)
        update, grad_over_v = self._update(state, grads, hyper)
        step = update * (self._lr(hyper, lr_factors_NP) * hyper.taken)
        return self.measure(state.params, grads, update, step, (grad_over_v, hyper.eps))

    def measure(
        self,
        params: Tensor,
        grads: Tensor,
        update: Tensor,
        step: Tensor,
        of_adam: tuple[Tensor, Tensor] | None,
    ) -> dict[str, Tensor]:
        """Measures a step, which is `update` times the LR. `of_adam` is `grad_over_v` and eps."""

        def by_matrix(flat: Tensor) -> list[Tensor]:
            views = self.layout.views(flat)
            return [views[name].flatten(2) for name in self.matrices]

        def sums(matrices: Iterable[Tensor]) -> Tensor:
            return torch.stack([matrix.sum((1, 2)) for matrix in matrices], 1)

        def block_means(sums_NM: Tensor) -> Tensor:
            sizes = (self._in_block * self._matrix_sizes).sum(1)
            return torch.where(self._in_block, sums_NM[:, None], 0).sum(2) / sizes

        relative_steps = map(relative_step, by_matrix(step), by_matrix(params))
        signals = {
            "grad_rms": block_means(sums(g * g for g in by_matrix(grads))).sqrt(),
            "update_rms": block_means(sums(u * u for u in by_matrix(update))).sqrt(),
            "relative_step": torch.stack(list(relative_steps), 1),
        }
        if of_adam is not None:
            ratios = sums(by_matrix(of_adam[0]))
            signals["grad_over_eps"] = signals["grad_rms"] / of_adam[1]
            signals["grad_over_v"] = block_means(ratios)
            signals["matrix_grad_over_v"] = ratios / self._matrix_sizes
        return signals


def gradient_norm(grads: Tensor, hyper: Hyper) -> Tensor:
    return (grads * grads).sum(1, keepdim=True).sqrt() * hyper.grad_scale


def _clip_scale(norm: Tensor, hyper: Hyper) -> Tensor:
    return hyper.grad_scale * (hyper.clip / (norm + 1e-6)).clamp(max=1.0)


def clip(grads: Tensor, hyper: Hyper) -> tuple[Tensor, Tensor]:
    norm = gradient_norm(grads, hyper)
    return grads * _clip_scale(norm, hyper), norm


def gate(
    alive: Tensor, grads: Tensor, loss_N1: Tensor, hyper: Hyper
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each run's gradient norm, clipping factor, and 1 if it moves."""
    norm = gradient_norm(grads, hyper)
    alive.logical_and_(loss_N1.isfinite() & norm.isfinite())
    return norm, _clip_scale(norm, hyper), alive * hyper.taken
