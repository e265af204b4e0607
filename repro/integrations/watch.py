"""Probes the attention of any model, with no edit to it."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from repro.errors import UserError
from repro.integrations.head_ranking import rank_heads
from repro.probes.routers import Routed, measure_routers
from repro.store.metric_names import flatten_probe
from repro.store.records import Facts
from repro.tracer.watcher import Observed, Watcher

NOTHING_SEEN = (
    "repro.watch saw no attention that it can measure. Run a forward pass inside the `with` block. "
    "FlashAttention and other custom kernels are hidden from it: load a transformers model with "
    "attn_implementation='sdpa', or 'eager' where that is refused. So is exported or scripted "
    "code: watch the model from before it was compiled."
)


class Seen(Observed):
    """What `watch` measured."""

    def __init__(self) -> None:
        super().__init__()
        self.routers: list[Routed] = []

    def __repr__(self) -> str:
        """Ranks the heads, the worst first, against the thresholds of the diagnosis."""
        if not self.layers:
            return "\n".join([*self.doubts, NOTHING_SEEN])
        heads = [len(layer["max_logit"]) for layer in self.layers]
        return rank_heads(self.record(), heads, self.facts, self.doubts)

    @property
    def facts(self) -> Facts:
        return Facts(
            head_dim=self.head_dim, seq_len=self.seq_len, attention_cap=self.attention_cap,
            qk_normed=self.qk_normed,
        )  # fmt: skip

    def stat(self, name: str) -> Tensor:
        """Returns a statistic as [layer, head]. Layers with fewer heads are filled up with NaN."""
        values = [layer[name].cpu() for layer in self._measured()]
        return nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=math.nan)

    def _measured(self) -> list[dict[str, Tensor]]:
        if not self.layers:
            raise UserError(NOTHING_SEEN)
        return self.layers

    @property
    def max_logit(self) -> Tensor:
        """Returns the largest visible q.k times the scale, without any additive mask."""
        return self.stat("max_logit")

    @property
    def entropy(self) -> Tensor:
        """Returns each head's entropy in nats, averaged over queries."""
        return self.stat("entropy")

    def record(self) -> dict[str, Any]:
        """Returns every statistic as nested lists, in the form of a line of attention.jsonl."""
        of_heads = {name: self.stat(name).tolist() for name in self._measured()[0]}
        return of_heads | self.beside_attention()

    def beside_attention(self) -> dict[str, Any]:
        """Returns what was seen of the residual stream, the routers and any overflow."""
        found = {k: x.tolist() for k, x in (self.stream | measure_routers(self.routers)).items()}
        return found | ({"overflow": self.overflow} if self.overflow else {})

    def as_dict(self) -> dict[str, float]:
        """Returns the statistics under flat names, for `wandb.log`."""
        return flatten_probe(self.record())


@contextmanager
def watch(
    model: nn.Module, padding_mask: Tensor | None = None, pool: bool = False
) -> Iterator[Seen]:
    """Measures the attention and the residual stream of the forward pass inside the block.

    Padded keys are hidden by the model's own mask. To leave padded queries out as well, pass
    `padding_mask`: [batch, tokens], true or 1 for real tokens. If `model` is called several
    times, the last call counts; with `pool`, they count as one batch.
    """
    seen = Seen()
    with (watcher := Watcher(model, seen, padding_mask, pool)).watching():
        yield seen
    # Other gates go by the same names, but nothing is chosen from them.
    logits = filter(watcher.choices.were_chosen_from, watcher.outputs.router_logits.values())
    seen.routers = watcher.choices.match([*logits])
    for doubt in seen.doubts if seen.layers else [*seen.doubts, NOTHING_SEEN]:
        warnings.warn(doubt, stacklevel=3)
