"""Guards against spikes. Each acts on the runs that ask for it, and never waits for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from repro.config.schema import Config
from repro.probes.adam import TINY
from repro.training.optimizer import Optimizer, State, clip, gradient_norm
from repro.training.schedule import Hyper

# The defaults of OLMo-core's SkipStepOptimizer, and of ZClip.
WINDOW, SKIP_SIGMAS = 128, 6.0
ZCLIP_WARMUP, ZCLIP_ALPHA, ZCLIP_THRESHOLD = 25, 0.97, 2.5

GUARD_SIGNALS = ("skipped", "z_clipped")


class Guards:
    def __init__(self, configs: Sequence[Config], optimizer: Optimizer) -> None:
        def column(name: str) -> Tensor:
            values = [[getattr(config.optim, name)] for config in configs]
            return torch.tensor(values).to(optimizer.device)

        self.optimizer, runs = optimizer, len(configs)
        self.skips, self.zclips = column("skip_steps"), column("zclip")
        self.clips_updates = column("update_clip")
        self.any_update_clip = any(config.optim.update_clip for config in configs)
        self.signals = torch.zeros(runs, len(GUARD_SIGNALS), device=optimizer.device)
        """Of the last step."""
        self.state: dict[str, Tensor] = {}
        """Goes into checkpoints. Empty if no run needs any."""
        if any(config.optim.skip_steps or config.optim.zclip for config in configs):
            shapes = {"history": (2, WINDOW), "norm_moments": (2,), "skipped": (1,)}
            self.state = {
                f"guard.{name}": torch.zeros(runs, *shape, device=optimizer.device)
                for name, shape in shapes.items()
            }

    def steer(self, step: int, grads: Tensor, loss_N1: Tensor, hyper: Hyper) -> Hyper:
        """`hyper` with any skip and any tighter clip."""
        if not self.state:
            return hyper
        history, norm = self.state["guard.history"], gradient_norm(grads, hyper)
        latest = torch.stack([loss_N1, norm], 1)
        skip = self.skips & _is_outlier(latest, history[..., : min(step - 1, WINDOW)])
        history[..., (step - 1) % WINDOW] = latest[..., 0]
        limit = torch.where(self.zclips, self._zclip_limit(step, norm), torch.inf)
        self.signals = torch.cat([skip, limit < torch.inf], 1).float()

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
        return hyper._replace(clip=hyper.clip.minimum(limit), taken=taken, bias1=bias1, bias2=bias2)

    def _zclip_limit(self, step: int, norm: Tensor) -> Tensor:
        moments = self.state["guard.norm_moments"]
        if step <= ZCLIP_WARMUP:
            variance, mean = torch.var_mean(self.state["guard.history"][:, 1, :step], 1, False)
            moments.copy_(torch.stack([mean, variance], 1))
            return torch.full_like(norm, torch.inf)
        mean, variance = moments.split(1, dim=1)
        z = (norm - mean) / (variance.sqrt() + 1e-6)
        limit = mean + ZCLIP_THRESHOLD**2 * variance.sqrt() / z
        limit = torch.where(z > ZCLIP_THRESHOLD, limit, torch.inf)
        clipped = norm.minimum(limit)
        mean.lerp_(clipped, 1 - ZCLIP_ALPHA)
        variance.lerp_((clipped - mean).square(), 1 - ZCLIP_ALPHA)
        return limit

    def update_factors(self, state: State, grads: Tensor, hyper: Hyper) -> Tensor:
        """StableAdamW: each tensor's LR is divided by its RMS of gradient / sqrt(v), above 1."""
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


def _is_outlier(latest: Tensor, earlier: Tensor) -> Tensor:
    """[N, 1], from the loss and the gradient norm as [N, 2, steps]. It needs half a window."""
    if earlier.shape[2] + 1 < WINDOW // 2:
        return torch.zeros_like(latest[:, 0], dtype=torch.bool)
    deviation, mean = torch.std_mean(earlier, 2, keepdim=True)
    return (latest - mean > SKIP_SIGMAS * deviation).any(1)
