"""What is measured on one forward pass of a user's model."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from repro.model.custom import Custom
from repro.model.layers import soft_cap, upcast
from repro.probes.attention import MAX_LOGITS_AT_ONCE
from repro.probes.gpt import DEAD_HEAD_SATURATION
from repro.probes.output import measure_output
from repro.probes.residual import measure_residual
from repro.probes.watcher import Observed, Watcher


@torch.no_grad()
def probe_custom(
    model: Custom, weights: dict[str, Tensor], tokens_BT: Tensor, output_cap: float | None
) -> dict[str, Tensor]:
    """As `probe_gpt`, for one run. Layers with fewer heads than others are filled up with NaN."""
    seen, residuals = Observed(), []

    def observe_block(block: object, inputs: object, outputs: Any) -> None:
        x = outputs[0] if isinstance(outputs, tuple | list) else outputs
        if isinstance(x, Tensor) and x.ndim == 3:
            residuals.append(measure_residual(upcast(x)))

    with ExitStack() as hooks:
        for block in (block for block in model.block_modules() if block is not model.user):
            hooks.enter_context(block.register_forward_hook(observe_block))
        with Watcher(model.user, seen).watching():
            logits_BTV, _ = functional_call(model, weights, (tokens_BT,))

    chunks = logits_BTV.flatten(0, 1).split(max(1, MAX_LOGITS_AT_ONCE // logits_BTV.shape[-1]))
    signals = measure_output(soft_cap(chunk, output_cap) for chunk in chunks)
    for name in residuals[0] if residuals else ():
        signals[name] = torch.stack([layer[name] for layer in residuals])
    for name in seen.layers[0] if seen.layers else ():
        layers = [layer[name] for layer in seen.layers]
        signals[name] = nn.utils.rnn.pad_sequence(layers, True, torch.nan)
    if seen.layers:
        signals["dead_heads"] = (signals["saturated"] > DEAD_HEAD_SATURATION).sum()
    return signals
