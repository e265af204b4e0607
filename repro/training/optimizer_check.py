"""Tries a user's optimiser before training, and refuses what could not work with it."""

import inspect
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from repro.config.identity import digest, settings
from repro.config.schema import Config, OptimConfig
from repro.config.user_code import load
from repro.errors import UserError
from repro.model.build import model_key
from repro.model.custom import as_user_error
from repro.training.optimizer import has_user_optimizer, make_rule
from repro.training.user_optimizer import RunOptimizer, adam_arguments

# Some optimisers only fill their state in the first.
TRIAL_STEPS = 3
TRIAL_LR, LOWER_LR = 1e-2, 1e-3

_tried: dict[str, dict[str, Any]] = {}


def check_optimizer(config: Config, vocab_size: int) -> dict[str, Any]:
    """Returns the facts of a user's optimiser for the run's header. Ours and rules have none."""
    optim = config.optim
    if not has_user_optimizer(optim):
        make_rule(optim)
        for name in optim.arguments:
            raise UserError(
                f"optim.arguments.{name} is for a torch.optim.Optimizer, and optim.name="
                f"{optim.name} ignores it. Unset it."
            )
        return {}
    for problem in _idle_settings(optim):
        raise UserError(f"{problem} Unset it.")
    config = replace(config, seed=0, optim=replace(optim, lr=TRIAL_LR))
    own = {key: x for key, x in settings(config, "").items() if key.startswith("optim.")}
    if (key := digest([own, model_key(config, vocab_size)])) not in _tried:
        with torch.random.fork_rng(devices=[]):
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


def _try(config: Config, vocab_size: int) -> dict[str, Any]:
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
    facts: dict[str, Any] = {"names": [type(each).__name__ for each in run.optimizers]}
    facts["decays_itself"], facts["takes"] = run.decays_itself, list(adam_arguments(optim))
    if run.is_adam:
        (beta1, beta2), eps = run.groups[0]["betas"], run.groups[0]["eps"]
        facts |= {"beta1": float(beta1), "beta2": float(beta2), "eps": eps}

    try:
        with as_user_error(f"A step of {name}, which gets no closure,"):
            problem = _try_steps(run, build(), build())
    except UserError:
        if config.run.device == "cpu":
            raise
        problem = None  # it may run only on a GPU, where training reports any error
    if problem:
        raise UserError(f"{name} {problem}")
    return {"optimizer": facts}


def _try_steps(run: RunOptimizer, resumed: RunOptimizer, slowed: RunOptimizer) -> str | None:
    """Steps on random gradients. Returns what is wrong, as the rest of a sentence."""
    draw = torch.Generator().manual_seed(0)
    start = {name: weight.detach().clone() for name, weight in run.weights.items()}

    def is_at(other: dict[str, Any]) -> bool:
        pairs = ((weight, other[name]) for name, weight in run.weights.items())
        return all(torch.allclose(one, two, 1e-6, 1e-7, equal_nan=True) for one, two in pairs)

    for step in range(1, TRIAL_STEPS + 1):
        grads: dict[str, Tensor] = {
            name: 0.01 * torch.randn(w.shape, generator=draw) for name, w in start.items()
        }
        if step == TRIAL_STEPS:
            resumed.restore(run.export())
            resumed.step(step, TRIAL_LR, run.weights, grads)
        run.step(step, TRIAL_LR, run.weights, grads)
        slowed.step(step, LOWER_LR if step > 1 else TRIAL_LR, slowed.weights, grads)
    if not is_at(resumed.weights):
        return (
            "would not resume as it trains. Keep its state in `self.state` or its attributes, as "
            "tensors, numbers, lists and dictionaries, and draw random numbers with torch."
        )
    if is_at(slowed.weights) and not is_at(start):
        return "does not read each group's `lr` at each step, so it would ignore the schedule."
    return None
