"""Our GPT with a Block or Variant of the user's, which may add matrices and give extras."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from repro.custom.extras import Extras, SameExtras, is_extra, join_signals, read_extras
from repro.model.attention import Kernel
from repro.model.block import Block
from repro.model.gpt import GPT
from repro.model.variants import Variant
from repro.numerics import Tensors
from repro.probes.routers import Routed, measure_routers
from repro.tracer.choices import Choices


class CustomGPT(GPT):
    def layer(self, block: Callable[..., Any], x_BTC: Tensor, kernel: Kernel) -> Any:
        extras: Tensors = {}

        def without_extras(*inputs: Any) -> tuple[Tensor, Tensor | None]:
            output, max_logit, *third = block(*inputs)
            for given in third:
                extras.update(read_extras(given, output).signals())
            return output, max_logit

        x_BTC, signals = super().layer(without_extras, x_BTC, kernel)
        return x_BTC, signals | extras

    def join_layers(self, by_layer: Sequence[Tensors]) -> Tensors:
        extras = join_signals(by_layer)
        if self.training:
            self._same_extras.check(extras)
        ours = [{name: x for name, x in own.items() if not is_extra(name)} for own in by_layer]
        return extras | super().join_layers(ours)

    @cached_property
    def _same_extras(self) -> SameExtras:
        return SameExtras()

    def outputs(self, tokens_BT: Tensor) -> Tensor:
        return self(tokens_BT)[0]

    def extras(self, tokens_BT: Tensor) -> list[Extras]:
        """Runs the model, and returns the extras of the blocks that give any."""
        found: list[Extras] = []
        with self._on_extras(found.append):
            self(tokens_BT)
        return found

    def probe_run(self, weights: Tensors, tokens_BT: Tensor, output_cap: float | None) -> Tensors:
        if type(self.blocks[0]) is Block:
            return super().probe_run(weights, tokens_BT, output_cap)
        choices, routers = Choices(), list[Routed]()
        with self._on_extras(lambda x: routers.extend(choices.match(x.router_logits))), choices:
            signals = super().probe_run(weights, tokens_BT, output_cap)
        return signals | measure_routers(routers)

    @contextmanager
    def _on_extras(self, take: Callable[[Extras], None]) -> Iterator[None]:
        def hook(block: nn.Module, inputs: object, outputs: Any) -> None:
            for given in outputs[2:]:
                take(read_extras(given, outputs[0]))

        with ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(hook))
            yield

    def matrices(self) -> list[str]:
        """Adds the matrices that no Linear of ours holds, other than tables and variants' gains."""
        holders = (m for m in self.modules() if isinstance(m, nn.Embedding | Variant))
        skipped = {id(weight) for m in holders for weight in m.parameters(recurse=False)}
        # A bare parameter shaped [1, C] is a gain that broadcasts.
        found = [
            name
            for name, w in self.named_parameters()
            if w.ndim > 1 and (name.endswith(".weight") or min(w.shape[-2:]) > 1)
            if id(w) not in skipped
        ]
        return list(dict.fromkeys([*super().matrices(), *found]))
