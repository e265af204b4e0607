"""Ranks the heads that `watch` measured against the diagnosis's thresholds, as text."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from repro.analysis.causes import BEYOND_CAP, SATURATED_SHARE, AttentionLogitGrowth
from repro.probes.attention import SATURATED_PROBABILITY
from repro.store.records import Facts, Header, Logs, Record
from repro.text import as_notes, counted, paragraphs, readable, table

MAX_HEADS_SHOWN = 10


class _Head(NamedTuple):
    layer: int
    head: int
    max_logit: float
    entropy: float
    saturated: float
    has_collapsed: bool


def rank_heads(record: Record, heads: Sequence[int], facts: Facts, doubts: Sequence[str]) -> str:
    """Lists the worst heads first. `record` is a probe's, and `heads` counts each layer's."""
    logs = Logs(Header("trainer", {}, facts), [], [{"step": 0, **record}])
    _, _, (collapsed,), threshold = AttentionLogitGrowth.collapses(logs)
    stats = [record[name] for name in ("max_logit", "entropy", "saturated")]
    found = [
        _Head._make([layer, head, *(x[layer][head] for x in stats), bool(collapsed[layer, head])])
        for layer, count in enumerate(heads)
        for head in range(count)
    ]
    found.sort(key=lambda h: (not _is_broken(h), not h.has_collapsed, -h.max_logit))
    rows = [("layer", "head", "max logit", "entropy", "saturated", "past the threshold")]
    rows += [_row(head, threshold) for head in found[:MAX_HEADS_SHOWN]]
    rest = len(found) - MAX_HEADS_SHOWN
    rule = (
        f"A head has collapsed if its max logit is above {readable(threshold)} and it is "
        f"saturated: over {SATURATED_SHARE:.0%} of its queries put more than "
        f"{SATURATED_PROBABILITY:g} on one key."
    )
    if facts.attention_cap:
        rule += f" A logit of {BEYOND_CAP:g} times the cap counts as saturated too."
    pretrained = "A pretrained model can come with a few collapsed heads. What counts is growth."
    return paragraphs(
        _summary(found, threshold),
        table(rows) + f"\nand {counted(rest, 'more head')}" * (rest > 0),
        f"{rule} Entropy is in nats.",
        as_notes([*doubts, *[pretrained] * bool(0 < collapsed.sum() < len(found) / 2)]),
    )


def _is_broken(head: _Head) -> bool:
    return math.isnan(head.max_logit) or head.max_logit == math.inf


def _summary(heads: Sequence[_Head], threshold: float) -> str:
    collapsed = sum(head.has_collapsed for head in heads)
    text = f"{collapsed:,} of {counted(len(heads), 'head')} collapsed"
    if high := sum(head.max_logit > threshold and not head.has_collapsed for head in heads):
        text += f"; {high:,} with a large logit, but not saturated"
    if broken := sum(map(_is_broken, heads)):
        text += f"; {broken:,} not finite"
    return f"{text}."


def _row(head: _Head, threshold: float) -> tuple[str, str, str, str, str, str]:
    past = "logit only" if head.max_logit > threshold else "-"
    if head.saturated > SATURATED_SHARE and past == "-":
        past = "saturation only"
    past = "not finite" if _is_broken(head) else "both: collapsed" if head.has_collapsed else past
    numbers = readable(head.max_logit), f"{head.entropy:.2f}", f"{head.saturated:.0%}"
    return str(head.layer), str(head.head), *numbers, past
