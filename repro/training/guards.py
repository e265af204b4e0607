"""Guards against spikes. Each acts on the runs that ask for it.

The step number is a tensor and nothing branches on it, so that a CUDA graph can hold the guards.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from repro.config.schema import Config
from repro.probes.weights import TINY
from repro.training.optimizer import Optimizer, State, clip, gradient_norm
from repro.training.schedule import Hyper

# The defaults of OLMo-core's SkipStepOptimizer, and of ZClip.
WINDOW, SKIP_SIGMAS = 128, 6.0
ZCLIP_WARMUP, ZCLIP_ALPHA, ZCLIP_THRESHOLD = 25, 0.97, 2.5

GUARD_SIGNALS = ("skipped", "z_clipped")


class Guards:
    """Step skipping, ZClip and update clipping, for a whole stack."""

    def __init__(self, configs: Sequence[Config], optimizer: Optimizer) -> None:
        def column(name: str) -> Tensor:
            values = [[getattr(config.optim, name)] for config in configs]
            return torch.tensor(values).to(optimizer.device)

        self.optimizer, runs = optimizer, len(configs)
        self.skips, self.zclips = column("skip_steps"), column("zclip")
        self.clips_updates = column("update_clip")
        self.any_update_clip = any(config.optim.update_clip for config in configs)
        self.state: dict[str, Tensor] = {}
        """Goes into checkpoints. Empty if no run needs any."""
        if any(config.optim.skip_steps or config.optim.zclip for config in configs):
            shapes = {"history": (2, WINDOW), "norm_moments": (2,), "skipped": (1,)}
            self.state = {
                f"guard.{name}": torch.zeros(runs, *shape, device=optimizer.device)
                for name, shape in shapes.items()
            }

    def steer(
        self, step: Tensor, grads: Tensor, loss_N1: Tensor, hyper: Hyper
    ) -> tuple[Hyper, Tensor]:
        """Returns `hyper` with any skip and any tighter clip, and GUARD_SIGNALS as [N, 2]."""
        if not self.state:
            return hyper, loss_N1.new_zeros(len(loss_N1), len(GUARD_SIGNALS))
        history, norm = self.state["guard.history"], gradient_norm(grads, hyper)
        latest = torch.stack([loss_N1, norm], 1)
        skip = self.skips & _is_outlier(latest, history, step)
        is_slot = torch.arange(WINDOW, device=step.device) == (step - 1) % WINDOW
        history.copy_(torch.where(is_slot, latest, history))
        limit = torch.where(self.zclips, self._zclip_limit(step, norm), torch.inf)

        # Bias correction counts the steps that were taken.
        skipped = self.state["guard.skipped"].add_(skip)
        bias1, bias2 = (
            torch.where(
                skipped > 0, -torch.expm1((step - skipped) * torch.log1p(-complement)), bias
            )
            for complement, bias in (
                (hyper.beta1_complement, hyper.bias1),
                (hyper.beta2_complement, hyper.bias2),
            )
        )
        taken = (~skip).float()
        hyper = hyper._replace(
            clip=hyper.clip.minimum(limit), taken=taken, bias1=bias1, bias2=bias2
        )
        return hyper, torch.cat([skip, limit < torch.inf], 1).float()

    def _zclip_limit(self, step: Tensor, norm: Tensor) -> Tensor:
        moments, warming_up = self.state["guard.norm_moments"], step <= ZCLIP_WARMUP
        mean, variance = moments.split(1, dim=1)
        z = (norm - mean) / (variance.sqrt() + 1e-6)
        limit = mean + ZCLIP_THRESHOLD**2 * variance.sqrt() / z
        limit = torch.where((z > ZCLIP_THRESHOLD) & ~warming_up, limit, torch.inf)
        clipped = norm.minimum(limit)
        mean = mean.lerp(clipped, 1 - ZCLIP_ALPHA)
        variance = variance.lerp((clipped - mean).square(), 1 - ZCLIP_ALPHA)
        so_far = torch.cat(_moments(self.state["guard.history"][:, 1], step, correction=0), 1)
        moments.copy_(torch.where(warming_up, so_far, torch.cat([mean, variance], 1).double()))
        return limit

    def update_factors(self, state: State, grads: Tensor, hyper: Hyper) -> Tensor:
        """Returns StableAdamW's factors: 1 / max(1, RMS of gradient / sqrt(v)), for each tensor."""
        squares = clip(grads, hyper)[0].square()
        second = state.second_moment.lerp(squares, hyper.beta2_complement) / hyper.bias2
        ratios, factors = (
            squares / second.maximum(hyper.eps**2).clamp(min=TINY),
            torch.ones_like(grads),
        )
        for name, where in self.optimizer.layout.slices.items():
            if name not in self.optimizer.muon_names:
                rms = ratios[:, where].mean(1, keepdim=True).sqrt()
                factors[:, where] = torch.where(self.clips_updates, 1 / rms.clamp(min=1), 1)
        return factors


def _is_outlier(latest: Tensor, history: Tensor, step: Tensor) -> Tensor:
    """Tells, as [N, 1], whether the loss or the gradient norm is far above its recent values."""
    mean, variance = _moments(history, step - 1, correction=1)
    is_far = latest.double() - mean > SKIP_SIGMAS * variance.sqrt()
    return is_far.any(1) & (step >= WINDOW // 2)


def _moments(history: Tensor, steps: Tensor, correction: int) -> tuple[Tensor, Tensor]:
    """Returns the mean and variance, in float64, of the slots that `steps` steps have filled."""
    count = steps.clamp(max=WINDOW)
    filled, values = torch.arange(WINDOW, device=steps.device) < count, history.double()
    mean = torch.where(filled, values, 0).sum(-1, keepdim=True) / count
    squares = torch.where(filled, values - mean, 0).square().sum(-1, keepdim=True)
    return mean, squares / (count - correction)
