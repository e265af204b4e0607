"""Gets the balancing loss of a `transformers` mixture of experts, and counts idle weights."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from repro.custom.extras import AUX_LOSS, NAMES, field_of
from repro.errors import UserError

# Some families are dense at some settings, and fail when they are asked for router logits.
EXPERT_CLASS = re.compile(r"Expert|Router|Gating|MoE$|MoeBlock$")
WEIGHT_NAMES = ("router_aux_loss_coef", "aux_loss_coef")


def _is_of_transformers(kind: type) -> bool:
    """Goes by its module's name, so that transformers need not be installed."""
    return kind.__module__.startswith("transformers")


def _gives_router_logits(model: Any) -> bool:
    """Asks the model without its head, since a balancing loss over no routers raises.

    A shallow model can have experts and no router, where its first layers route by a hash.
    """
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            tokens = torch.zeros(1, 2, dtype=torch.long)
            output = model.base_model.eval()(tokens, output_router_logits=True, use_cache=False)
        return field_of(output, "router_logits") != ()
    except Exception:  # It may run only on a GPU. Training reports any error.
        return True
    finally:
        for module, mode in modes.items():
            module.training = mode


class Balancing:
    """The `transformers` mixtures within a model.

    They give a balancing loss only on request, and weigh it only when they are given labels.
    """

    def __init__(self, model: nn.Module) -> None:
        mixtures: list[Any] = [
            module
            for module in model.modules()
            if hasattr(module, "base_model") and any(map(_is_of_transformers, type(module).__mro__))
            if any(EXPERT_CLASS.search(type(part).__name__) for part in module.modules())
            if _gives_router_logits(module)
        ]
        for mixture in mixtures:
            mixture.config.output_router_logits = True
        self.is_present = bool(mixtures)
        self.weights = {getattr(m, n) for m in mixtures for n in WEIGHT_NAMES if hasattr(m, n)}

    def extras(self, output: Any) -> dict[str, Any]:
        """Returns the extras of the model's output, with a balancing loss at its weight."""
        extras = {name: field_of(output, name) for name in NAMES}
        loss = extras[AUX_LOSS]
        if self.is_present and loss is not None and _is_of_transformers(type(output)):
            if len(self.weights) != 1:
                raise UserError(
                    "The weight of this model's aux_loss is not known. Wrap the model, and return "
                    "an object of your own with .logits and the weighted .aux_loss."
                )
            (weight,) = self.weights
            extras[AUX_LOSS] = weight * loss if weight else None
            extras["scalars"] = {**(extras["scalars"] or {}), "balancing_loss": loss}
        return extras


def idle_weights(blocks: Iterable[nn.Module], chosen_of_experts: Mapping[int, int]) -> int | None:
    """Counts the experts' weights that a token does not use, or None if no experts are found.

    Experts are the members of a list, or the slices of a 3D weight, where there are as many as a
    router has. `chosen_of_experts` maps that number to how many of them a token takes.
    """
    counts: dict[Tensor, int] = {}
    for module in (module for block in blocks for module in block.modules()):
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and len(module) in chosen_of_experts:
            counts |= {w: len(module) for w in module.parameters() if w.ndim > 1}
        for weight in module.parameters(recurse=False):
            if weight.ndim == 3 and len(weight) in chosen_of_experts:
                counts[weight] = len(weight)
    idle = (w.numel() * (1 - chosen_of_experts[count] / count) for w, count in counts.items())
    return round(sum(idle)) if counts else None
