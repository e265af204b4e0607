"""Runs a user's model or Block before training, to check it and to learn what it does."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from repro.config.file_audit import noting_files
from repro.config.identity import model_targets
from repro.config.schema import Config
from repro.custom.build import make_model
from repro.custom.dry_run import sample_tokens, weights_of
from repro.custom.extras import AUX_LOSS
from repro.custom.mixtures import idle_weights
from repro.errors import UserError, as_user_error, first_line
from repro.model.interface import Model
from repro.tracer.watcher import Observed, Watcher


@dataclass(frozen=True)
class Behaviour:
    """What a model does, as far as its weights do not show it."""

    heads: int
    """Summed over the layers."""
    head_dim: int
    attention_cap: float | None = None
    qk_normed: bool | None = None
    cannot_stack: str | None = None
    """The reason, for a model that does not run under vmap."""
    cautions: Sequence[str] = ()
    """Sentences for the user."""
    routers_train: bool | None = None
    """Whether its router logits have gradients. None if it gives none."""
    idle_size: int | None = None
    """The weights of a mixture that a token does not use, if that is known."""


def try_factory(config: Config, vocab_size: int) -> Behaviour:
    """Checks the output of a user's model, and finds its attention."""
    model: Any = make_model(config, vocab_size)
    name, seq_len, seen = config.arch.factory, config.train.seq_len, Observed()
    with as_user_error(f"Running {name}'s model"), _trying(config, vocab_size) as tokens_BT:
        with torch.no_grad(), Watcher(model.user, seen).watching():
            logits = model.eval().outputs(tokens_BT)
        shape = list(logits.shape) if isinstance(logits, Tensor) else []
        if shape[:-1] != [2, seq_len] or shape[-1] < vocab_size:
            raise UserError(
                f"{name}'s model must turn tokens [B, T] into logits [B, T, V], or into an object "
                f"with .logits. For B=2, T={seq_len} and V={vocab_size} it gave "
                f"{shape or 'a ' + type(logits).__name__}."
            )
        expects_loss = any(model.balancing.weights)
        routers_train, idle = _try_extras(model, model.block_modules(), tokens_BT, expects_loss)
        cannot_stack = _why_not_stacked(model, tokens_BT)
    blind = [] if seen.layers else ["No attention was found in it, so no head is probed."]
    return Behaviour(
        sum(len(layer["entropy"]) for layer in seen.layers), seen.head_dim or 1,
        seen.attention_cap, seen.qk_normed, cannot_stack, [*seen.doubts, *blind], routers_train,
        idle,
    )  # fmt: skip


def try_block(config: Config, vocab_size: int, ours: Behaviour) -> Behaviour:
    """Adds what a user's Block does to `ours`. The blocks are alike, so one stands for all."""
    model: Any = make_model(replace(config, model=replace(config.model, depth=1)), vocab_size)
    model.initialise(0)
    try:
        with _trying(config, vocab_size) as tokens_BT:
            routers_train, idle = _try_extras(model, model.blocks, tokens_BT)
            cannot_stack = _why_not_stacked(model, tokens_BT)
    except UserError:
        raise
    except Exception:  # A Block may run only on a GPU. Training reports any error.
        return ours
    idle = idle and idle * config.model.depth
    return replace(ours, cannot_stack=cannot_stack, routers_train=routers_train, idle_size=idle)


@contextmanager
def _trying(config: Config, vocab_size: int) -> Iterator[Tensor]:
    """Gives random tokens. Notes the files that the block reads, and keeps the random state."""
    with torch.random.fork_rng(devices=[]), noting_files(*model_targets(config)):
        torch.default_generator.manual_seed(0)
        yield sample_tokens(config, vocab_size)


def _try_extras(
    model: Any, blocks: Iterable[nn.Module], tokens_BT: Tensor, expects_loss: bool = False
) -> tuple[bool | None, int | None]:
    """Refuses an auxiliary loss that would not train. Returns `routers_train` and `idle_size`."""
    watcher = Watcher(model.train(), Observed())
    with torch.enable_grad(), watcher.watching():
        found = model.extras(tokens_BT)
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
    router_logits = [x for extras in found for x in extras.router_logits]
    if not (routers := watcher.choices.match(router_logits)):
        return None, None
    chosen = {(logits.shape[1], choices.shape[1]) for logits, choices in routers}
    is_known = watcher.choices.all_seen and len(dict(chosen)) == len(chosen)
    idle = idle_weights(blocks, dict(chosen)) if is_known else None
    return all(x.requires_grad for x in router_logits), idle


def _why_not_stacked(model: Model, tokens_BT: Tensor) -> str | None:
    def forward(weights: dict[str, Tensor], tokens_BT: Tensor) -> Tensor:
        outputs, signals = functional_call(model, weights, (tokens_BT,))
        return outputs.sum() + signals.get(AUX_LOSS, 0.0)

    try:
        with torch.enable_grad():
            pair = {name: torch.stack([tensor] * 2) for name, tensor in weights_of(model).items()}
            vmap(forward)(pair, tokens_BT[:, None]).sum().backward()
    except Exception as error:
        return first_line(error)
    return None
