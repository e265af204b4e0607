"""Gives a user's model the interface that the step needs."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from repro.custom.autocast import CastCalls
from repro.custom.extras import Extras, SameExtras, field_of, read_extras
from repro.custom.mixtures import Balancing
from repro.model.attention import Kernel, eager
from repro.model.interface import EachRun, Model, ModelParts, call_with, one_run, vector_gains
from repro.numerics import Tensors, soft_cap
from repro.probes.activations import measure_output
from repro.probes.attention import MAX_LOGITS_AT_ONCE, count_dead
from repro.probes.routers import measure_routers
from repro.tracer.modules import find_blocks
from repro.tracer.watcher import Observed, Watcher
from repro.training.precision import FP32, Precision

# Vocabularies are often rounded up to a multiple of 64 or 128.
MAX_PADDING = 128
# Only its name tells what a matrix is for. One that makes q, k and v at once counts as q and k.
QK_NAME = re.compile(r"(^|[._])(w?[qk]|w?qkv?|query|key)([._]|$)|\.c_attn\.|\.in_proj_weight", re.I)
ATTENTION_NAME = re.compile(r"attn|attention|(^|[._])(w?[vo]|value)([._]|$)", re.I)


@contextmanager
def _numerics(tokens_BT: Tensor) -> Iterator[None]:
    """Keeps attention eager, since no fused kernel has been checked on a user's model."""
    with sdpa_kernel(SDPBackend.MATH), CastCalls(tokens_BT.device.type, tokens_BT.shape[1]):
        yield


class UserModel(Model):
    """Wraps the user's module. Its parts are found from the types and names of its submodules."""

    returns_logits = True

    def __init__(
        self, user: nn.Module, vocab_size: int, precision: Precision, center_head: bool
    ) -> None:
        super().__init__()
        self.user, self.vocab_size, self.precision = user, vocab_size, precision
        self.has_after_step = center_head
        self.balancing, self._same_extras = Balancing(user), SameExtras()
        self.train()  # transformers hands some models over in eval mode

    def forward(
        self, tokens_BT: Tensor, kernel: Kernel = eager, each_run: EachRun = one_run
    ) -> tuple[Tensor, Tensors]:
        logits, signals = each_run(self._logits_and_signals, self.user, tokens_BT)
        if self.training:
            self._same_extras.check(signals)
        return logits, signals

    def _logits_and_signals(self, user: nn.Module, tokens_BT: Tensor) -> tuple[Tensor, Tensors]:
        logits, given = self._run(user, tokens_BT, self.precision)
        return logits, read_extras(given, logits).signals()

    def _run(self, user: nn.Module, tokens_BT: Tensor, precision: Precision) -> tuple[Tensor, Any]:
        with _numerics(tokens_BT), precision.autocast(tokens_BT.device.type):
            output = user(tokens_BT.contiguous())
        logits = field_of(output, "logits")
        return output if logits is None else logits, self.balancing.extras(output)

    def outputs(self, tokens_BT: Tensor) -> Tensor:
        """Returns the logits, computed in fp32."""
        return self._run(self.user, tokens_BT, FP32)[0]

    def extras(self, tokens_BT: Tensor) -> list[Extras]:
        logits, given = self._run(self.user, tokens_BT, self.precision)
        return [read_extras(given, logits)]

    def gradient(
        self, objective: Tensor, params: Tensor, weights: Callable[[], Tensors], tokens_BT: Tensor
    ) -> Tensor:
        """Gives activation checkpointing the weights and the casts of the pass that it repeats.

        Such a model does not run under vmap, so the stack's first run is its only one.
        """
        own = {name: tensor[0] for name, tensor in weights().items()}
        for name, template in self.named_parameters():
            own[name].requires_grad_(template.requires_grad)
        with _numerics(tokens_BT):
            return call_with(own, lambda _: torch.autograd.grad(objective, params)[0], self)

    def probe(self, weights: Tensors, tokens_BT: Tensor, output_cap: float | None) -> Tensors:
        # The watcher follows real tensors, so it takes one run at a time.
        runs = (dict(zip(weights, own, strict=True)) for own in zip(*weights.values(), strict=True))
        each = [call_with(own, UserModel._probe_run, self, tokens_BT, output_cap) for own in runs]
        return {name: torch.stack([signals[name] for signals in each]) for name in each[0]}

    @torch.no_grad()
    def _probe_run(self, tokens_BT: Tensor, output_cap: float | None) -> Tensors:
        """Layers with fewer heads are filled up with NaN."""
        seen = Observed()
        with (watcher := Watcher(self.user, seen)).watching():
            logits_BTV, given = self._run(self.user, tokens_BT, FP32)

        chunks = logits_BTV.flatten(0, 1).split(max(1, MAX_LOGITS_AT_ONCE // logits_BTV.shape[-1]))
        signals = measure_output(soft_cap(chunk, output_cap) for chunk in chunks)
        router_logits = read_extras(given, logits_BTV).router_logits
        signals |= measure_routers(watcher.choices.match(router_logits))
        signals |= seen.stream
        for name in seen.layers[0] if seen.layers else ():
            layers = [layer[name] for layer in seen.layers]
            signals[name] = nn.utils.rnn.pad_sequence(layers, True, torch.nan)
        if seen.layers:
            signals["dead_heads"] = count_dead(signals["saturated"])
        return signals

    def after_step(self, max_logit_LH: Tensor) -> Tensors:
        head = attrgetter(self._head_name)(self)
        return {self._head_name: head - head.mean(0)}

    def become_template(self, device: torch.device) -> None:
        self._head_name = str(self.parts().head)
        self.to(device)

    def parts(self) -> ModelParts:
        names = {id(weight): name for name, weight in self.named_parameters()}
        embeddings = list(dict.fromkeys(names[id(w)] for w in self._embeddings() if id(w) in names))
        ends = {id(weight) for weight in (*self._embeddings(), self._head())}
        blocks = [
            [names[id(w)] for w in block.parameters() if w.ndim > 1 and id(w) not in ends]
            for block in self.block_modules()
        ]
        matrices = list(dict.fromkeys(name for block in blocks for name in block))
        qk = [name for name in matrices if QK_NAME.search(name)]
        vo = [name for name in matrices if ATTENTION_NAME.search(name) and name not in qk]
        head = names.get(id(self._head()))
        return ModelParts(blocks, embeddings, head, qk, vo, vector_gains(self))

    def block_modules(self) -> list[nn.Module]:
        return find_blocks(self, [*self._embeddings(), self._head()]) or [self.user]

    def _embeddings(self) -> list[Tensor]:
        return [module.weight for module in self.modules() if isinstance(module, nn.Embedding)]

    def _head(self) -> Tensor | None:
        """Returns the last linear layer, if it is as wide as the vocabulary."""
        if callable(named := getattr(self.user, "get_output_embeddings", None)) and named():
            return named().weight
        linears = [module for module in self.modules() if isinstance(module, nn.Linear)]
        is_head = linears and 0 <= linears[-1].out_features - self.vocab_size < MAX_PADDING
        return linears[-1].weight if is_head else None
