"""Builds any model that a config describes, and checks it against the seam."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.func import functional_call, vmap

from repro.config.schema import Config
from repro.config.sources import source_digest
from repro.errors import UserError, first_line
from repro.model.build import build_model
from repro.model.custom import Behaviour, Custom
from repro.model.factory import blamed, call_factory
from repro.model.gpt import GPT
from repro.model.seam import check_anatomy
from repro.probes.watcher import Observed, Watcher

_behaviours: dict[str, Behaviour] = {}


def model_key(config: Config, vocab_size: int) -> str:
    """Equal for configs whose models have the same shape and code."""
    code = source_digest(config.arch.factory or config.arch.block or "")
    return repr((config.model, config.arch, code, config.norm, config.train.seq_len, vocab_size))


def make_model(config: Config, vocab_size: int, seed: int = 0) -> GPT | Custom:
    """Modules that draw their own weights do so from `seed`. `initialise` draws the others."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = (
            _custom(config, vocab_size) if config.arch.factory else build_model(config, vocab_size)
        )
    check_anatomy(model, vocab_size)
    return model


def _custom(config: Config, vocab_size: int) -> Custom:
    def build() -> Custom:
        bf16 = config.train.precision == "bf16"
        return Custom(call_factory(config, vocab_size), vocab_size, bf16, config.loss.center)

    model, key = build(), model_key(config, vocab_size)
    if key not in _behaviours:
        # On another copy, since running a model can change its buffers.
        _behaviours[key] = _try_out(build(), str(config.arch.factory), config.train.seq_len)
    model.behaviour = _behaviours[key]
    return model


def _try_out(model: Custom, name: str, seq_len: int) -> Behaviour:
    tokens_BT, seen = torch.randint(model.vocab_size, (2, seq_len)), Observed()
    tokens_BT[1, :-1], tokens_BT[1, -1] = (
        tokens_BT[0, :-1],
        (tokens_BT[0, -1] + 1) % model.vocab_size,
    )
    with blamed(f"Running {name}'s model"), torch.no_grad(), Watcher(model.user, seen).watching():
        logits, _ = model.eval()(tokens_BT)
    shape = list(logits.shape) if isinstance(logits, Tensor) else []
    if shape[:-1] != [2, seq_len] or shape[-1] < model.vocab_size:
        raise UserError(
            f"{name}'s model must turn tokens [B, T] into logits [B, T, V], or into an object with "
            f".logits. For B=2, T={seq_len} and V={model.vocab_size} it gave "
            f"{shape or 'a ' + type(logits).__name__}."
        )
    cautions = list(seen.doubts)
    if (logits[0, :-1] - logits[1, :-1]).abs().max() > 1e-4 * logits.abs().max():
        cautions.append("Its logits depend on later tokens, so its loss is too low. Mask them.")
    if not seen.layers:
        cautions.append("No attention was found in it, so no head is probed.")
    heads = sum(len(layer["entropy"]) for layer in seen.layers)
    return Behaviour(
        heads * seen.head_dim, seen.head_dim or 1, _why_not_stacked(model.train(), tokens_BT),
        seen.facts, cautions,
    )  # fmt: skip


def _why_not_stacked(model: Custom, tokens_BT: Tensor) -> str | None:
    def pair(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        return {name: torch.stack([tensor] * 2) for name, tensor in named}

    def forward(weights: dict[str, Tensor], tokens_BT: Tensor) -> Tensor:
        return functional_call(model, weights, (tokens_BT, model.bf16))[0]

    try:
        with torch.enable_grad():
            weights = pair(model.named_parameters()) | pair(model.named_buffers())
            vmap(forward)(weights, tokens_BT[:, None]).sum().backward()
    except Exception as error:
        return first_line(error)
    return None
