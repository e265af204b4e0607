"""Builds a model of the user's, tries it out, and gives it the interface that the trainer needs."""

import inspect
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from repro.config.arguments import parse_arguments
from repro.config.schema import Config
from repro.config.user_code import load
from repro.errors import UserError, first_line
from repro.model.autocast import CastCalls
from repro.model.extras import AUX_LOSS, field_of, read_extras
from repro.model.extras_trial import try_extras
from repro.model.interface import ModelParts, StackWeights, Stage, tensor_names, vector_gains
from repro.model.mixtures import Balancing
from repro.model.variants import Variant
from repro.tracer.watcher import Observed, Watcher

# Vocabularies are often rounded up to a multiple of 64 or 128.
MAX_PADDING = 128
# Only its name tells what a matrix is for. One that makes q, k and v at once counts as q and k.
QK_NAME = re.compile(r"(^|[._])(w?[qk]|w?qkv?|query|key)([._]|$)|\.c_attn\.|\.in_proj_weight", re.I)
ATTENTION_NAME = re.compile(r"attn|attention|(^|[._])(w?[vo]|value)([._]|$)", re.I)

SIZES = ("vocab_size", "seq_len", "width", "depth", "heads")


@dataclass(frozen=True)
class Behaviour:
    """What only running the model shows."""

    attention_width: int = 0
    head_dim: int = 1
    cannot_stack: str | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    cautions: Sequence[str] = ()
    routers: Mapping[str, Any] = field(default_factory=dict)


@contextmanager
def _numerics(tokens_BT: Tensor) -> Iterator[None]:
    """Keeps attention eager, since no fused kernel has been checked on a user's model."""
    with sdpa_kernel(SDPBackend.MATH), CastCalls(tokens_BT.device.type, tokens_BT.shape[1]):
        yield


class UserModel(nn.Module):
    """Wraps the user's module. Its parts are found from the types and names of its submodules."""

    def __init__(self, user: nn.Module, vocab_size: int, bf16: bool, center_head: bool) -> None:
        super().__init__()
        self.user, self.vocab_size, self.bf16, self.center_head = (
            user,
            vocab_size,
            bf16,
            center_head,
        )
        self.variants: list[Variant] = []
        self.behaviour, self.balancing = Behaviour(), Balancing(user)
        self.train()  # transformers hands some models over in eval mode

    def forward(self, tokens_BT: Tensor, bf16: bool = False) -> tuple[Tensor, None, Any]:
        """Returns the logits, no max logits, and the extras."""
        device = tokens_BT.device.type
        with _numerics(tokens_BT), torch.autocast(device, torch.bfloat16, bf16, False):
            output = self.user(tokens_BT.contiguous())
        logits = field_of(output, "logits")
        return output if logits is None else logits, None, self.balancing.extras(output)

    def gradient(
        self, objective: Tensor, params: Tensor, weights: StackWeights, tokens_BT: Tensor
    ) -> Tensor:
        """Gives activation checkpointing the weights and the casts of the pass that it repeats.

        Such a model does not run under vmap, so the stack's first run is its only one.
        """
        own = {name: tensor[0] for name, tensor in weights().items()}
        for name, template in self.named_parameters():
            own[name].requires_grad_(template.requires_grad)
        backward = Stage(self, lambda _: torch.autograd.grad(objective, params), list(own))
        with _numerics(tokens_BT):
            return functional_call(backward, backward.select(own), ())[0]

    def stages(self) -> list[Stage]:
        return [Stage(self, lambda model, tokens, _: model(tokens, self.bf16), tensor_names(self))]

    def block_modules(self) -> list[nn.Module]:
        """Returns the members of its largest list of modules with matrices, or else all of it."""
        lists = [m for m in self.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
        ends = {id(weight) for weight in (*self._embeddings(), self._head())}

        def size(module: nn.Module) -> int:
            return sum(w.numel() for w in module.parameters() if w.ndim > 1 and id(w) not in ends)

        largest = max(lists, key=size, default=None)
        # The layers of one MLP are no list of blocks.
        if largest is None or size(largest) < 0.8 * size(self):
            return [self.user]
        return [member for member in largest.children() if size(member)]

    def _embeddings(self) -> list[Tensor]:
        return [module.weight for module in self.modules() if isinstance(module, nn.Embedding)]

    def _head(self) -> Tensor | None:
        """Returns the last linear layer, if it is as wide as the vocabulary."""
        if callable(named := getattr(self.user, "get_output_embeddings", None)) and named():
            return named().weight
        linears = [module for module in self.modules() if isinstance(module, nn.Linear)]
        is_head = linears and 0 <= linears[-1].out_features - self.vocab_size < MAX_PADDING
        return linears[-1].weight if is_head else None

    def parts(self) -> ModelParts:
        names = {id(weight): name for name, weight in self.named_parameters()}
        embeddings = list(dict.fromkeys(names[id(w)] for w in self._embeddings() if id(w) in names))
        head, ends = (
            names.get(id(self._head())),
            {id(w) for w in (*self._embeddings(), self._head())},
        )
        blocks = [
            [names[id(w)] for w in block.parameters() if w.ndim > 1 and id(w) not in ends]
            for block in self.block_modules()
        ]
        matrices = list(dict.fromkeys(name for block in blocks for name in block))
        found, qk = self.behaviour, [name for name in matrices if QK_NAME.search(name)]
        vo = [name for name in matrices if ATTENTION_NAME.search(name) and name not in qk]
        return ModelParts(
            blocks, embeddings, head, found.attention_width, found.head_dim,
            returns_logits=True, adjusts=self.center_head, cannot_stack=found.cannot_stack,
            cautions=found.cautions, facts={"external": True, **found.facts},
            qk=qk, vo=vo, gains=vector_gains(self),
        )  # fmt: skip

    def initialise(self, seed: int) -> None:
        """Does nothing, since the factory drew the weights under this seed."""

    def after_step(self, max_logit_LH: Tensor) -> dict[str, Tensor]:
        head = attrgetter(self._head_name)(self)
        return {self._head_name: head - head.mean(0)}

    def place(self, device: torch.device) -> None:
        self._head_name = str(self.parts().head)
        self.to(device)

    def tune_for_gpu(self) -> None:
        """Does nothing, since the user's code runs as it is written."""


def call_factory(config: Config, vocab_size: int) -> nn.Module:
    """Calls `arch.factory` with the model's sizes and its own arguments."""
    name, shape = str(config.arch.factory), config.model
    factory = load(name, "arch.factory")
    values = (vocab_size, config.train.seq_len, shape.width, shape.depth, shape.heads)
    for key in config.arch.arguments.keys() & SIZES:
        raise UserError(f"arch.{key} is passed already: set it under model., train. or data.")
    with as_user_error(f"Calling {name}({', '.join(SIZES)})"):
        keywords = parse_arguments(factory, config.arch.arguments, "arch", SIZES)
        # By name where the factory allows it, so that their order does not matter.
        sizes = dict(zip(SIZES, values, strict=True))
        try:
            call = inspect.signature(factory).bind(**sizes, **keywords)
        except TypeError:
            call = inspect.signature(factory).bind(*values, **keywords)
        module: Any = factory(*call.args, **call.kwargs)
    if not isinstance(module, nn.Module):
        raise UserError(f"{name} must return an nn.Module, but returned {type(module).__name__}.")
    return module.to("cpu", torch.float32)


@contextmanager
def as_user_error(what: str) -> Iterator[None]:
    """Turns an error in the user's code into one message, with the line that raised it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{what} failed with {type(error).__name__}: {error} ({place.filename}, line "
            f"{place.lineno})."
        ) from error


def _try_out(model: UserModel, name: str, seq_len: int) -> Behaviour:
    """Runs the model once, to check its output and to find its attention."""
    tokens_BT, seen = torch.randint(model.vocab_size, (2, seq_len)), Observed()
    with (
        as_user_error(f"Running {name}'s model"),
        torch.no_grad(),
        Watcher(model.user, seen).watching(),
    ):
        logits, *_ = model.eval()(tokens_BT)
    shape = list(logits.shape) if isinstance(logits, Tensor) else []
    if shape[:-1] != [2, seq_len] or shape[-1] < model.vocab_size:
        raise UserError(
            f"{name}'s model must turn tokens [B, T] into logits [B, T, V], or into an object with "
            f".logits. For B=2, T={seq_len} and V={model.vocab_size} it gave "
            f"{shape or 'a ' + type(logits).__name__}."
        )
    cautions = list(seen.doubts)
    if not seen.layers:
        cautions.append("No attention was found in it, so no head is probed.")
    heads = sum(len(layer["entropy"]) for layer in seen.layers)
    with as_user_error(f"Running {name}'s model"):
        expects_loss = any(model.balancing.weights)
        routers = try_extras(model, model.block_modules(), tokens_BT, expects_loss)
    return Behaviour(
        heads * seen.head_dim, seen.head_dim or 1, _why_not_stacked(model.train(), tokens_BT),
        seen.facts, cautions, routers,
    )  # fmt: skip


def _why_not_stacked(model: UserModel, tokens_BT: Tensor) -> str | None:
    def pair(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        return {name: torch.stack([tensor] * 2) for name, tensor in named}

    def forward(weights: dict[str, Tensor], tokens_BT: Tensor) -> Tensor:
        logits, _, given = functional_call(model, weights, (tokens_BT, model.bf16))
        return logits.sum() + read_extras(given, logits).signals().get(AUX_LOSS, 0.0)

    try:
        with torch.enable_grad():
            weights = pair(model.named_parameters()) | pair(model.named_buffers())
            vmap(forward)(weights, tokens_BT[:, None]).sum().backward()
    except Exception as error:
        return first_line(error)
    return None
