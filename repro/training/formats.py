"""What a 16-bit format asks of the update: a loss scale for fp16, and rounding for 16-bit weights.

Each wraps an optimiser. Nothing branches on a value, so that a CUDA graph can hold them.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from repro.numerics import Tensors
from repro.probes.weights import TINY, lost_to_rounding
from repro.training.guards import Guarded
from repro.training.optimizer import Optimizer, Wrapper
from repro.training.schedule import Hyper

# The defaults of torch's GradScaler.
FIRST_SCALE, GROWTH_INTERVAL = 2.0**16, 2000
# fp16's smallest number. Gradients that overflow even under this scale end the run.
LEAST_SCALE = 2.0**-24


class LossScaled(Wrapper):
    """Keeps each run's gradients within fp16's range, as a GradScaler of its own would.

    A step whose gradients overflow is skipped, and halves the scale. Many good steps double it.
    """

    def __init__(self, inner: Guarded) -> None:
        scale = torch.full_like(inner.alive, FIRST_SCALE, dtype=torch.float32)
        own = {"optimizer.loss_scale": scale, "optimizer.good_steps": torch.zeros_like(scale)}
        super().__init__(inner, own)
        self.loss_scale = scale[:, 0]

    def step(self, grads: Tensor, loss_N1: Tensor, hyper: Hyper) -> Tensors:
        scale, good_steps = self.own.values()
        # No scale mends a forward pass that overflowed.
        can_retry = loss_N1.isfinite() & (scale > LEAST_SCALE)
        skips = ~grads.isfinite().all(1, keepdim=True) & can_retry
        grads.div_(scale).masked_fill_(skips, 0)
        signals = {"loss_scale": scale[:, 0].clone(), "overflowed": skips[:, 0]}

        good_steps.add_(1).mul_(~skips)
        grows = good_steps == GROWTH_INTERVAL
        scale.mul_(torch.where(skips, 0.5, 1.0 + grows))
        good_steps.mul_(~grows)
        return self.inner.step(grads, loss_N1, hyper._replace(taken=(~skips).float())) | signals


class Rounded(Wrapper):
    """Keeps the weights, gradients and moments at values that `dtype` can hold.

    The update itself is computed in fp32 and rounded once, as in a fused optimiser.
    """

    def __init__(self, inner: Optimizer, params: Tensor, dtype: torch.dtype) -> None:
        super().__init__(inner, {})
        self.params, self.dtype = params, dtype
        self._round([params])

    def step(self, grads: Tensor, loss_N1: Tensor, hyper: Hyper) -> Tensors:
        self._round([grads, self.params])
        before = self.params.clone()
        signals = self.inner.step(grads, loss_N1, hyper)
        change = self.params - before
        lost = lost_to_rounding(before, change, self.dtype).sum(1)
        self._round([self.params, *self.inner.moments()])
        return signals | {"lost_updates": lost / (change.abs().sum(1) + TINY)}

    def _round(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            tensor.copy_(tensor.to(self.dtype))
