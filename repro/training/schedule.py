"""The numbers that differ between the runs of a stack, and from step to step."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from repro.config.schema import Config
from repro.training.learning_rates import learning_rate as learning_rate
from repro.training.planted import planted


class Hyper(NamedTuple):
    """One [N, 1] column each. They are tensors so that changing them recompiles nothing."""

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
    taken: Tensor = torch.ones(())
    """0 where a guard skips the step, and otherwise 1."""


def hyper_row(config: Config, step: int) -> list[float]:
    """One run's values for one step, in the order of `Hyper`."""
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
        "taken": 1.0,
        **planted(config, step),
    }
    return [row[name] for name in Hyper._fields]
