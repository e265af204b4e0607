"""LR schedules. Each is one class; all share the linear warm-up and the floor."""

import math
from functools import cache

from repro.config.schema import Config, OptimConfig
from repro.config.sources import load


class Schedule:
    """A constant LR, and the base of every schedule."""

    def __init__(self, optim: OptimConfig) -> None:
        self.optim = optim

    def level(self, step: int, steps: int, warmup: int) -> float:
        """From 1 for the peak to 0 for the floor, for a `step` from `warmup` + 1 to `steps`."""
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


BY_NAME = {"cosine": Cosine, "wsd": WarmupStableDecay, "linear": Linear, "constant": Schedule}


@cache
def schedule_class(name: str) -> type[Schedule]:
    return BY_NAME.get(name) or load(name, "optim.schedule", Schedule)


def learning_rate(config: Config, step: int) -> float:
    """Steps count from 1, and the last one of a decay is at the floor."""
    optim, steps = config.optim, config.train.steps
    warmup = round(optim.warmup * steps)
    if step <= warmup:
        return optim.lr * step / warmup
    floor = min(optim.min_lr, optim.lr)
    level = schedule_class(optim.schedule)(optim).level(step, steps, warmup)
    return floor + (optim.lr - floor) * level
