"""Trains stacks in memory."""

from dataclasses import replace

import torch

from repro.sweep.assembly import make_stack
from repro.sweep.local import OneStackRunner
from repro.sweep.worker import Worker
from repro.training.loop import train
from repro.training.schedule import Hyper, hyper_columns


class MemoryLog:
    def __init__(self):
        self.rows, self.probes, self.final_loss = [], [], None
        self.log_steps, self.log_probe = self.rows.extend, self.probes.append

    def start(self, init_loss):
        self.init_loss = init_loss

    def should_stop(self):
        return False

    def loss_jumped_after(self, step):
        return False

    def checkpoint(self, step, arrays):
        """A slow compilation can make one due."""

    def finish(self, final_loss, arrays):
        self.final_loss, self.arrays = final_loss, arrays()


def run(configs, corpus):
    logs = [MemoryLog() for _ in configs]
    train(make_stack(configs, corpus), logs, lambda: False)
    return logs


def with_lr(config, lr):
    return replace(config, optim=replace(config.optim, lr=lr))


def weights_of(stack, run=0):
    return {name: weight[run].double() for name, weight in stack.weights().items()}


def loss_and_norm(signals, run=0):
    return [signals[name][run].item() for name in ("loss", "grad_norm")]


def first_hyper(configs):
    return Hyper(*torch.from_numpy(hyper_columns(configs, 1)))


def train_cells(cells, worker=None):
    """Trains registered cells as one stack, in this process unless the worker has a GPU."""
    runner = OneStackRunner()
    runner.workers = lambda stacks: [worker or Worker(1)]
    runner.train(cells)
