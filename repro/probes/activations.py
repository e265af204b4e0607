"""Statistics of the output logits and of the residual stream."""

from collections.abc import Iterable

import torch
from torch import Tensor

from repro.numerics import upcast


@torch.no_grad()
def measure_output(chunks_MV: Iterable[Tensor]) -> dict[str, Tensor]:
    per_token = [
        torch.stack([logits.logsumexp(-1), logits.mean(-1), logits.amax(-1)])
        for logits in map(upcast, chunks_MV)
    ]
    log_z, mean, top = torch.cat(per_token, dim=1)
    return {
        "log_z": log_z.mean(),
        "log_z_rms": rms(log_z),
        "output_logit_mean": mean.mean(),
        "output_logit_max": top.max(),
    }


def rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()


def measure_residual(x_BTC: Tensor) -> dict[str, Tensor]:
    return residual_signals(x_BTC.square().mean((0, 1)), x_BTC.abs().max())


def residual_signals(power_C: Tensor, largest: Tensor) -> dict[str, Tensor]:
    """Takes each channel's mean square, and the largest magnitude."""
    power = power_C.mean()
    return {
        "activation_rms": power.sqrt(),
        "activation_max": largest,
        # 1 if all channels are alike, and the width if one holds everything.
        "activation_kurtosis": (power_C / power).square().mean(),
    }
