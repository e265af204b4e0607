"""Measures one forward pass of our GPT, or of a user's model."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from repro.model.block import Block
from repro.model.custom import UserModel
from repro.model.extras import read_extras
from repro.model.gpt import GPT
from repro.model.kernels import Attended, repeat_heads
from repro.model.loss import output_logits
from repro.model.variants import Variant
from repro.numerics import soft_cap, upcast
from repro.probes.activations import measure_output, measure_residual
from repro.probes.attention import MAX_LOGITS_AT_ONCE, causal_bias, measure_attention
from repro.probes.routers import Routed, measure_routers
from repro.probes.weights import measure_qk_weights
from repro.tracer.choices import Choices
from repro.tracer.watcher import Observed, Watcher

DEAD_HEAD_SATURATION = 0.9


@torch.no_grad()
def probe_gpt(
    model: GPT, weights: dict[str, Tensor], tokens_BT: Tensor, output_cap: float | None
) -> dict[str, Tensor]:
    """Returns the signals as [L, H], [L] or scalars, in the dtype of `weights`. Runs under vmap."""
    by_layer: dict[str, list[Tensor]] = defaultdict(list)
    bias = causal_bias(tokens_BT.shape[1], tokens_BT.device)

    def note(stats: dict[str, Tensor]) -> None:
        for name, value in stats.items():
            by_layer[name].append(value)

    def observing_kernel(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> Attended:
        k, v = (repeat_heads(x, q.shape[1], dim=1) for x in (k, v))
        stats, output = measure_attention(q, k, variant.scale, bias, variant.cap, v)
        note(stats)
        assert output is not None
        return output, None

    wq_by_layer, wk_by_layer, choices = [], [], Choices()
    routers: list[Routed] = []

    def observe_block(block: Any, inputs: object, outputs: Any) -> None:
        for given in outputs[2:]:
            routers.extend(choices.match(read_extras(given, outputs[0]).router_logits))
        wq_HDC, wk_HDC = block.attention.head_weights()
        note(measure_residual(outputs[0]) | block.gain_sizes())
        wq_by_layer.append(wq_HDC)
        wk_by_layer.append(wk_HDC)

    with ExitStack() as hooks:
        for block in model.blocks:
            hooks.enter_context(block.register_forward_hook(observe_block))
        if type(model.blocks[0]) is not Block:
            hooks.enter_context(choices)
        hidden_BTC, _ = functional_call(model, weights, (tokens_BT, observing_kernel))

    signals = {name: torch.stack(values) for name, values in by_layer.items()}
    head = weights[model.head_name]
    chunks = hidden_BTC.flatten(0, 1).split(max(1, MAX_LOGITS_AT_ONCE // len(head)))
    return {
        **signals,
        **measure_routers(routers),
        **measure_qk_weights(torch.stack(wq_by_layer), torch.stack(wk_by_layer)),
        "dead_heads": (signals["saturated"] > DEAD_HEAD_SATURATION).sum(),
        **measure_output(output_logits(chunk, head, output_cap) for chunk in chunks),
        "mean_embedding_norm": head.mean(0).norm(),
    }


@torch.no_grad()
def probe_user_model(
    model: UserModel, weights: dict[str, Tensor], tokens_BT: Tensor, output_cap: float | None
) -> dict[str, Tensor]:
    """Does the same for one run of a user's model.

    Layers with fewer heads are filled up with NaN.
    """
    seen, residuals = Observed(), []

    def observe_block(block: object, inputs: object, outputs: Any) -> None:
        x = outputs[0] if isinstance(outputs, tuple | list) else outputs
        if isinstance(x, Tensor) and x.ndim == 3:
            residuals.append(measure_residual(upcast(x)))

    with ExitStack() as hooks:
        for block in (block for block in model.block_modules() if block is not model.user):
            hooks.enter_context(block.register_forward_hook(observe_block))
        with (watcher := Watcher(model.user, seen)).watching():
            logits_BTV, _, given = functional_call(model, weights, (tokens_BT,))

    chunks = logits_BTV.flatten(0, 1).split(max(1, MAX_LOGITS_AT_ONCE // logits_BTV.shape[-1]))
    signals = measure_output(soft_cap(chunk, output_cap) for chunk in chunks)
    signals |= measure_routers(watcher.choices.match(read_extras(given, logits_BTV).router_logits))
    for name in residuals[0] if residuals else ():
        signals[name] = torch.stack([layer[name] for layer in residuals])
    for name in seen.layers[0] if seen.layers else ():
        layers = [layer[name] for layer in seen.layers]
        signals[name] = nn.utils.rnn.pad_sequence(layers, True, torch.nan)
    if seen.layers:
        signals["dead_heads"] = (signals["saturated"] > DEAD_HEAD_SATURATION).sum()
    return signals
