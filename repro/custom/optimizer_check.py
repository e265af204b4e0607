"""Tries a user's optimiser before training, and refuses what could not work with it."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from repro.config.file_audit import noting_files
from repro.config.identity import settings
from repro.config.schema import SCHEDULES, Config, OptimConfig
from repro.config.user_code import load
from repro.custom.build import model_key
from repro.custom.run_optimizer import DECAY_NAMES, RunOptimizer, adam_arguments, rule_class
from repro.errors import UserError, as_user_error
from repro.hashing import digest
from repro.store.records import OptimizerFacts
from repro.training.schedule import Schedule, learning_rate

# Some optimisers only fill their state in the first step.
TRIAL_STEPS = 3
TRIAL_LR, LOWER_LR = 1e-2, 1e-3

_tried: dict[str, OptimizerFacts] = {}


def check_schedule(config: Config) -> None:
    """Loads a user's schedule and asks it once, which shows the files that it reads."""
    if (name := config.optim.schedule) not in SCHEDULES:
        load(name, "optim.schedule", Schedule)
        with as_user_error(f"optim.schedule={name}"), noting_files(name):
            learning_rate(config, config.train.steps)


def check_optimizer(config: Config, vocab_size: int) -> OptimizerFacts | None:
    """Returns the facts of a user's optimiser for the run's header. Ours and rules have none."""
    optim = config.optim
    if rule := rule_class(optim):
        # A rule may run only on a GPU. Training reports any error.
        with noting_files(optim.name), torch.random.fork_rng(devices=[]):
            made = rule(optim)
            with suppress(Exception):
                made.direction(*torch.ones(3, 1, 2, 2))
        for name in optim.arguments:
            raise UserError(
                f"optim.arguments.{name} is for a torch.optim.Optimizer, and optim.name="
                f"{optim.name} ignores it. Unset it."
            )
        return None
    for problem in _idle_settings(optim):
        raise UserError(f"{problem} Unset it.")
    config = replace(config, seed=0, optim=replace(optim, lr=TRIAL_LR))
    own = {key: x for key, x in settings(config, "").items() if key.startswith("optim.")}
    if (key := digest([own, model_key(config, vocab_size)])) not in _tried:
        with torch.random.fork_rng(devices=[]), noting_files(optim.name):
            _tried[key] = _try(config, vocab_size)
    return _tried[key]


def _idle_settings(optim: OptimConfig) -> Iterator[str]:
    """Describes each changed setting that would do nothing, or the wrong thing."""
    name, passed = f"optim.name={optim.name}", adam_arguments(optim)
    changed = [f.name for f in fields(optim) if getattr(optim, f.name) != f.default]
    arguments = {"beta1": "betas", "beta2": "betas", "eps": "eps", "muon_momentum": "momentum"}
    for key in changed:
        if key in arguments and arguments[key] not in passed:
            yield f"optim.{key} does not reach {name}, whose settings go under optim.arguments."
        elif key == "update_clip":
            yield f"optim.update_clip needs our own Adam's moments, which {name} lacks."
        elif key == "mup_base_width":
            yield f"optim.mup_base_width has no rule for {name}: a function can set such LRs."
        elif key.endswith("_lr_factor") and not isinstance(load(optim.name, "optim.name"), type):
            yield f"optim.{key} cannot change the groups that the function {optim.name} makes."


def _try(config: Config, vocab_size: int) -> OptimizerFacts:
    def build(lr: float = TRIAL_LR) -> RunOptimizer:
        at_lr = replace(config, optim=replace(config.optim, lr=lr))
        return RunOptimizer(at_lr, vocab_size, torch.device("cpu"))

    run, optim, name = build(), config.optim, f"optim.name={config.optim.name}"
    for optimizer in run.optimizers:
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise UserError(
                f"{name} needs a closure, to compute the loss again within a step. A stack "
                "computes one gradient a step: train it in your own loop, with repro.Recorder."
            )
        if all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval")):
            raise UserError(
                f"{name} validates on other weights than it trains on, which a stack cannot do. "
                "Train it in your own loop, with repro.Recorder."
            )
    if run.decays_itself and optim.weight_decay not in (0, OptimConfig.weight_decay):
        raise UserError(
            f"{name} has a weight decay of its own, so optim.weight_decay={optim.weight_decay:g} "
            "would be a second one. Drop either."
        )
    if [each["lr"] for each in run.groups] == [each["lr"] for each in build(LOWER_LR).groups]:
        raise UserError(f"{name} ignores the LR that it is given. Pass that on to the optimiser.")
    names = [type(each).__name__ for each in run.optimizers]
    facts = OptimizerFacts(names, decays_itself=run.decays_itself, takes=[*adam_arguments(optim)])
    if run.is_adam:
        (beta1, beta2), eps = run.groups[0]["betas"], run.groups[0]["eps"]
        facts = replace(facts, beta1=float(beta1), beta2=float(beta2), eps=eps)

    try:
        with as_user_error(f"A step of {name}, which gets no closure,"):
            problem = _try_steps(run, build(), build())
            is_asked = any(key in optim.arguments for key in DECAY_NAMES)
            if not optim.weight_decay and not is_asked and _decays(build()):
                problem = (
                    "decays the weights by itself, so optim.weight_decay=0 would be untrue. Unset "
                    "that, or turn the optimiser's own decay off."
                )
    except UserError:
        if config.run.device == "cpu":
            raise
        problem = None  # it may run only on a GPU, where training reports any error
    if problem:
        raise UserError(f"{name} {problem}")
    return facts


def _decays(run: RunOptimizer) -> bool:
    """Tells whether steps with no gradient shrink the weights."""
    start = {name: weight.detach().clone() for name, weight in run.weights.items()}
    for step in range(1, TRIAL_STEPS + 1):
        run.step(step, TRIAL_LR, run.weights, {n: torch.zeros_like(w) for n, w in start.items()})
    # Noise would move as many weights away from 0 as toward it.
    moves = torch.cat([((run.weights[n] - w) * w).flatten().sign() for n, w in start.items()])
    return bool((moves < 0).sum() > 2 * (moves > 0).sum())


def _try_steps(run: RunOptimizer, resumed: RunOptimizer, slowed: RunOptimizer) -> str | None:
    """Steps on random gradients. Returns what is wrong, as the rest of a sentence."""
    draw = torch.Generator().manual_seed(0)
    start = {name: weight.detach().clone() for name, weight in run.weights.items()}

    def is_at(other: dict[str, Any], tolerance: float = 1e-6) -> bool:
        pairs = ((weight, other[name]) for name, weight in run.weights.items())
        return all(
            torch.allclose(a, b, tolerance, tolerance / 10, equal_nan=True) for a, b in pairs
        )

    for step in range(1, TRIAL_STEPS + 1):
        grads: dict[str, Tensor] = {
            name: 0.01 * torch.randn(w.shape, generator=draw) for name, w in start.items()
        }
        if step == TRIAL_STEPS:
            resumed.restore(run.export())
            resumed.step(step, TRIAL_LR, run.weights, grads)
        run.step(step, TRIAL_LR, run.weights, grads)
        slowed.step(step, LOWER_LR if step > 1 else TRIAL_LR, slowed.weights, grads)
        if step == 1:
            start = {name: weight.detach().clone() for name, weight in run.weights.items()}
    if not is_at(resumed.weights):
        return (
            "would not resume as it trains. Keep its state in `self.state` or its attributes, as "
            "tensors, numbers, lists and dictionaries, and draw random numbers with torch."
        )
    # Exactly, since an optimiser that sets its own step size may begin with a tiny one.
    if is_at(slowed.weights, tolerance=0) and not is_at(start, tolerance=0):
        return "does not read each group's `lr` at each step, so it would ignore the schedule."
    return None
