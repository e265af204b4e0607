"""Runs a user's model or Block once in training mode, to learn of its extras and check them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from repro.errors import UserError
from repro.model.extras import AUX_LOSS, Extras, read_extras
from repro.model.interface import Model
from repro.model.kernels import eager
from repro.model.mixtures import idle_weights
from repro.tracer.watcher import Observed, Watcher


def stage_extras(model: Model, tokens_BT: Tensor) -> list[Extras]:
    """Runs the model on its own weights, and returns the extras of the stages that give any."""
    x, found = tokens_BT, []
    for stage in model.stages():
        x, _, *extras = stage(x, eager)
        found += [read_extras(given, x) for given in extras]
    return found


def try_extras(
    model: Any, blocks: Iterable[nn.Module], tokens_BT: Tensor, expects_loss: bool = False
) -> dict[str, Any]:
    """Refuses an auxiliary loss that would not train, and returns facts about the routers."""
    watcher = Watcher(model.train(), Observed())
    with torch.enable_grad(), watcher.watching():
        found = stage_extras(model, tokens_BT)
    losses = [extras.aux_loss for extras in found if extras.aux_loss is not None]
    if any(loss != 0 and not loss.requires_grad for loss in losses):
        raise UserError(
            "The model's aux_loss has no gradient, so it would train nothing. Compute it without "
            "detach() or item(), or give it under `scalars`."
        )
    if expects_loss and not losses:
        raise UserError(
            "The transformers model within this one has a balancing loss, which its output drops. "
            "Return that model's own output, or set its router_aux_loss_coef to 0."
        )
    for name, module in model.named_modules():
        if not losses and getattr(getattr(module, AUX_LOSS, None), "grad_fn", None):
            raise UserError(
                f"{name}.aux_loss would be dropped, since the output does not hold it. Return it "
                "as .aux_loss beside .logits, or from a Block as `x, max_logit, {'aux_loss': ...}`."
            )
    routers = watcher.choices.match([x for extras in found for x in extras.router_logits])
    if not routers:
        return {}
    chosen = {(logits.shape[1], choices.shape[1]) for logits, choices in routers}
    is_known = watcher.choices.all_seen and len(dict(chosen)) == len(chosen)
    return {
        "routers_train": all(x.requires_grad for extras in found for x in extras.router_logits),
        "idle_size": idle_weights(blocks, dict(chosen)) if is_known else None,
    }
