"""Builds and steps the `torch.optim.Optimizer` that `optim.name` names, for one run."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from repro.config.arguments import parse_arguments, signature
from repro.config.schema import Config, OptimConfig
from repro.config.user_code import load
from repro.custom.build import make_model
from repro.custom.model import UserModel
from repro.custom.optimizer_state import pack, unpack
from repro.errors import UserError, as_user_error
from repro.hashing import digest
from repro.iterables import group
from repro.training.update_rules import RULE_CLASSES, UpdateRule

DECAY_NAMES = ("weight_decay", "wd")
ADAMS = (torch.optim.Adam, torch.optim.AdamW)


def rule_class(optim: OptimConfig) -> type[UpdateRule] | None:
    """Returns the UpdateRule that `optim.name` names. Anything else must make a torch optimiser."""
    named = RULE_CLASSES.get(optim.name) or load(optim.name, "optim.name")
    return named if isinstance(named, type) and issubclass(named, UpdateRule) else None


def steps_as_adam(optimizer: Optimizer) -> bool:
    """Goes by the code, since NAdam, RAdam, LAMB and AdEMAMix name their state as Adam does."""
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(torch.optim.Adam.step)


def adam_arguments(optim: OptimConfig) -> dict[str, Any]:
    """Returns what our own settings pass to torch's Adam or AdamW. No other optimiser gets any."""
    ours = {"betas": (optim.beta1, optim.beta2), "eps": optim.eps}
    is_adam = load(optim.name, "optim.name") in ADAMS
    return {name: x for name, x in ours.items() if is_adam and name not in optim.arguments}


class RunOptimizer:
    """One run's optimiser, or several that share its weights between them.

    It works on a model of its own, which never runs. So it may replace a weight's `.data`, and
    rounds alike wherever the run lies in a stack.
    """

    def __init__(self, config: Config, vocab_size: int, device: torch.device) -> None:
        self.config, self.device = config, device
        model = make_model(config, vocab_size, config.seed)
        model.initialise(config.seed)
        self.weights: dict[str, nn.Parameter] = dict(model.to(device).named_parameters())
        self._model = model
        self._build()

    def _build(self) -> None:
        optim, names = self.config.optim, {id(w): name for name, w in self.weights.items()}
        self._seed(0)
        with as_user_error(f"Building optim.name={optim.name}"):
            made = self._call(load(optim.name, "optim.name"))
        self.optimizers: list[Optimizer] = list(made) if isinstance(made, list | tuple) else [made]
        if not (self.optimizers and all(isinstance(o, Optimizer) for o in self.optimizers)):
            raise UserError(
                f"optim.name={optim.name} must return a torch.optim.Optimizer, or a list of them, "
                f"but returned {type(made).__name__}."
            )
        held = [weight for each in self.groups for weight in each["params"]]
        if len({id(weight) for weight in held} & names.keys()) < len(held):
            raise UserError(
                f"optim.name={optim.name} must hold the model's own parameters, and each only once."
            )
        if any(each.get("lr") is None for each in self.groups):
            raise UserError(
                f"optim.name={optim.name} keeps no `lr` in its param_groups, where the schedule "
                "sets it. Pass it to Optimizer.__init__ among the defaults."
            )
        self.lr_ratios = [float(each["lr"]) / optim.lr for each in self.groups]
        self.group_names = [[names[id(w)] for w in each["params"]] for each in self.groups]
        for each, own in zip(self.groups, self.group_names, strict=True):
            each.setdefault("param_names", [name.removeprefix("user.") for name in own])
        self.decays_itself = any(name in optim.arguments for name in DECAY_NAMES) or any(
            each.get(name) for each in self.groups for name in DECAY_NAMES
        )

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [each for optimizer in self.optimizers for each in optimizer.param_groups]

    @property
    def is_adam(self) -> bool:
        return all(map(steps_as_adam, self.optimizers))

    def _call(self, target: Any) -> Any:
        optim, is_class = self.config.optim, isinstance(target, type)
        if not (issubclass(target, Optimizer) if is_class else callable(target)):
            raise UserError(
                f"optim.name: {optim.name} must be a subclass of torch.optim.Optimizer or of "
                "repro.UpdateRule, or a function of the model and the LR that returns an optimiser."
            )
        known = list(signature(target)[0])
        passed = [*known[: 1 if is_class else 2], "lr"]
        for name in optim.arguments.keys() & passed:
            raise UserError(f"optim.arguments.{name} is passed already. The LR is optim.lr.")
        arguments = parse_arguments(target, optim.arguments, "optim.arguments", passed)
        if not is_class:
            model = self._model.user if isinstance(self._model, UserModel) else self._model
            if "lr" in known[1:]:
                return target(model, lr=optim.lr, **arguments)
            return target(model, optim.lr, **arguments)

        lr_groups = self._model.parts().lr_groups.items()
        factors = {name: optim.lr_factor(kind) for kind, names in lr_groups for name in names}
        trained = [name for name, weight in self.weights.items() if weight.requires_grad]
        params: list[Any] = [self.weights[name] for name in trained]
        if set(factors.values()) != {1}:
            params = [
                {
                    "params": [self.weights[n] for n in same],
                    "lr": optim.lr * factors.get(same[0], 1),
                }
                for same in group(trained, lambda name: factors.get(name, 1))
            ]
        # The class's own default would decay the weights a second time.
        no_decay = {name: 0.0 for name in DECAY_NAMES if name in known}
        return target(params, lr=optim.lr, **no_decay | adam_arguments(optim) | arguments)

    def _seed(self, step: int) -> None:
        """Makes random draws depend on the seed and the step alone, as a resumed run needs."""
        seed = int(digest(["optimizer", self.config.seed, step]), 16)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def step(
        self, number: int, lr: float, weights: Mapping[str, Tensor], grads: Mapping[str, Tensor]
    ) -> None:
        """Steps from `weights`, which stay as they are. The new ones are then in `self.weights`."""
        with torch.no_grad():
            for name, weight in self.weights.items():
                weight.copy_(weights[name])
                weight.grad = grads[name].clone() if weight.requires_grad else None
        for each, ratio in zip(self.groups, self.lr_ratios, strict=True):
            each["lr"] = lr * ratio
        self._seed(number)
        with torch.no_grad():
            for optimizer in self.optimizers:
                optimizer.step()
        self._model.zero_grad()

    def export(self) -> dict[str, Tensor]:
        return pack(self.optimizers, self.weights)

    def restore(self, packed: Mapping[str, Any]) -> None:
        self._build()
        unpack(packed, self.optimizers, self.weights)
        for each in self.groups:  # a rescue may have changed them
            each.update(adam_arguments(self.config.optim))
