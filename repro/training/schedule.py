"""The numbers that change from step to step: the LR, Adam's corrections and any injected fault.

Each LR schedule is one class. All share the linear warm-up and the floor.
"""

import math
from collections.abc import Sequence
from functools import cache
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from repro.config.schema import Config, OptimConfig
from repro.model.loss import Coefficients


class Schedule:
    """A constant LR, and the base of every schedule."""

    def __init__(self, optim: OptimConfig) -> None:
        self.optim = optim

    def level(self, step: int, steps: int, warmup: int) -> float:
        """Returns 1 for the peak and 0 for the floor, for a `step` from `warmup` + 1 to `steps`."""
        return 1.0


class Cosine(Schedule):
    def level(self, step: int, steps: int, warmup: int) -> float:
        return (1 + math.cos(math.pi * ((step - warmup) / (steps - warmup)))) / 2


class Linear(Schedule):
    def level(self, step: int, steps: int, warmup: int) -> float:
        return (steps - step) / (steps - warmup)


class WarmupStableDecay(Schedule):
    def level(self, step: int, steps: int, warmup: int) -> float:
        return min(1.0, (steps - step) / max(1, round(self.optim.cooldown * steps)))


SCHEDULE_CLASSES = {
    "cosine": Cosine,
    "wsd": WarmupStableDecay,
    "linear": Linear,
    "constant": Schedule,
}


@cache
def schedule_class(name: str) -> type[Schedule]:
    return SCHEDULE_CLASSES.get(name) or resolve_name(name)


def learning_rate(config: Config, step: int) -> float:
    """Returns the LR of a step. Steps count from 1, and the last one of a decay is at the floor."""
    optim, steps = config.optim, config.train.steps
    warmup = round(optim.warmup * steps)
    if step <= warmup:
        return optim.lr * step / warmup
    floor = min(optim.min_lr, optim.lr)
    level = schedule_class(optim.schedule)(optim).level(step, steps, warmup)
    return floor + (optim.lr - floor) * level


class Hyper(NamedTuple):
    """A step's hyperparameters, as [N, 1] tensors, so that changing them recompiles nothing."""

    lr: Tensor
    independent_decay: Tensor
    coupled_decay: Tensor
    beta1_complement: Tensor
    beta2_complement: Tensor
    bias1: Tensor
    bias2: Tensor
    eps: Tensor
    clip: Tensor
    grad_scale: Tensor
    z_loss: Tensor
    mu_loss: Tensor
    logit_push: Tensor
    router_z: Tensor
    taken: Tensor = torch.ones(())
    """0 where the step is skipped, and otherwise 1."""

    @property
    def coefficients(self) -> Coefficients:
        return Coefficients(self.z_loss, self.mu_loss, self.logit_push, self.router_z)


def hyper_columns(configs: Sequence[Config], step: int) -> np.ndarray:
    """Returns the fields of `Hyper` for one step, as [field, N, 1]."""
    return np.array([hyper_row(c, step) for c in configs], np.float32).T[..., None].copy()


def hyper_row(config: Config, step: int) -> list[float]:
    optim, lr = config.optim, learning_rate(config, step)
    coupled = optim.decay == "coupled"
    row = {
        "lr": lr,
        "independent_decay": 0.0 if coupled else optim.weight_decay * lr / optim.lr,
        "coupled_decay": optim.weight_decay if coupled else 0.0,
        "beta1_complement": 1 - optim.beta1,
        "beta2_complement": 1 - optim.beta2,
        "bias1": 1 - optim.beta1**step,
        "bias2": 1 - optim.beta2**step,
        "eps": optim.eps,
        "clip": optim.clip or math.inf,
        "z_loss": config.loss.z_loss,
        "mu_loss": config.loss.mu_loss,
        "router_z": config.loss.router_z,
        "taken": 1.0,
        **injected_faults(config, step),
    }
    return [row[name] for name in Hyper._fields]


def injected_faults(config: Config, step: int) -> dict[str, float]:
    plant = config.plant
    into_spike = step - round(plant.grad_spike_at * config.train.steps)
    return {
        "grad_scale": plant.grad_spike if 0 < into_spike <= plant.grad_spike_steps else 1.0,
        "logit_push": plant.logit_push,
    }
