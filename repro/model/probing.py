"""Measures one forward pass of our GPT, layer by layer."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from repro.model.attention import Attended, repeat_heads
from repro.model.loss import output_logits
from repro.model.variants import Variant
from repro.numerics import Tensors
from repro.probes.activations import measure_output, measure_residual, rms
from repro.probes.attention import MAX_LOGITS_AT_ONCE, causal_bias, count_dead, measure_attention
from repro.probes.weights import measure_qk_weights


@torch.no_grad()
def probe_gpt(model: Any, weights: Tensors, tokens_BT: Tensor, output_cap: float | None) -> Tensors:
    """Returns one run's signals as [L, H], [L] or scalars. Runs under vmap."""
    by_layer: dict[str, list[Tensor]] = defaultdict(list)
    bias = causal_bias(tokens_BT.shape[1], tokens_BT.device)

    def note(stats: Tensors) -> None:
        for name, value in stats.items():
            by_layer[name].append(value)

    def observing_kernel(q: Tensor, k: Tensor, v: Tensor, variant: Variant, **_: Any) -> Attended:
        k, v = (repeat_heads(x, q.shape[1], dim=1) for x in (k, v))
        stats, output = measure_attention(q, k, variant.scale, bias, variant.cap, v)
        note(stats)
        assert output is not None
        return output, None

    def observe_block(block: Any, inputs: object, outputs: Any) -> None:
        note(measure_residual(outputs[0]) | _gain_sizes(block) | _head_weights(block.attention))

    with ExitStack() as hooks:
        for block in model.blocks:
            hooks.enter_context(block.register_forward_hook(observe_block))
        hidden_BTC, _ = functional_call(model, weights, (tokens_BT, observing_kernel))

    signals = {name: torch.stack(values) for name, values in by_layer.items()}
    of_weights = measure_qk_weights(signals.pop("wq"), signals.pop("wk"))
    head = weights[model.head_name]
    chunks = hidden_BTC.flatten(0, 1).split(max(1, MAX_LOGITS_AT_ONCE // len(head)))
    return {
        **signals,
        **of_weights,
        "dead_heads": count_dead(signals["saturated"]),
        **measure_output(output_logits(chunk, head, output_cap) for chunk in chunks),
        "mean_embedding_norm": head.mean(0).norm(),
    }


def _gain_sizes(block: Any) -> Tensors:
    """Measures the gains that act on the attention's logits."""
    sizes = {}
    if of_variant := [gain.flatten() for gain in block.attention.variant.parameters()]:
        sizes["qk_gain_max"] = torch.cat(of_variant).abs().max()
    if (gain := getattr(block.attention_norm, "gain", None)) is not None:
        sizes["pre_norm_gain_rms"] = rms(gain)
    return sizes


def _head_weights(attention: Any) -> Tensors:
    """Returns the query and key weights as [H, D, C]."""
    config = attention.config
    wq, wk = (x.weight.unflatten(0, (-1, config.head_dim)) for x in (attention.q, attention.k))
    return {"wq": wq, "wk": repeat_heads(wk, config.heads, dim=0)}
