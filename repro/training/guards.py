"""Guards against spikes. Each acts on the runs that ask for it.

The step number is a tensor and nothing branches on it, so that a CUDA graph can hold the guards.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from repro.config.schema import Config
from repro.model.interface import Model
from repro.numerics import Tensors
from repro.probes.weights import TINY
from repro.training.optimizer import AdamW, Optimizer, Wrapper, clipped, gradient_norm
from repro.training.schedule import Hyper
from repro.training.signals import Record
from repro.training.update_rules import UpdateRule

# The defaults of OLMo-core's SkipStepOptimizer, and of ZClip.
WINDOW, SKIP_SIGMAS = 128, 6.0
ZCLIP_WARMUP, ZCLIP_ALPHA, ZCLIP_THRESHOLD = 25, 0.97, 2.5


def is_guarded(config: Config) -> bool:
    return config.optim.skip_steps or config.optim.zclip


def _column(configs: Sequence[Config], name: str, device: torch.device) -> Tensor:
    return torch.tensor([[getattr(config.optim, name)] for config in configs]).to(device)


class Guarded(Wrapper):
    """Wraps an optimiser in step skipping and ZClip. It also skips where `hyper.taken` is 0."""

    def __init__(self, inner: Optimizer, configs: Sequence[Config]) -> None:
        self.configs, device = configs, inner.alive.device
        self.skips, self.zclips = (_column(configs, key, device) for key in ("skip_steps", "zclip"))
        self._step = torch.zeros((), dtype=torch.long, device=device)
        shapes = {"history": (2, WINDOW), "norm_moments": (2,), "skipped": (1,)}
        own = {
            f"guard.{name}": torch.zeros(len(configs), *shape, device=device)
            for name, shape in shapes.items()
        }
        super().__init__(inner, own)

    def begin_step(self, step: int) -> None:
        self._step.fill_(step)
        self.inner.begin_step(step)

    def step(self, grads: Tensor, loss_N1: Tensor, hyper: Hyper) -> Tensors:
        hyper, signals = self.steer(self._step, grads, loss_N1, hyper)
        return self.inner.step(grads, loss_N1, hyper) | signals

    def label(self, run: int, signals: Record) -> Record:
        if not is_guarded(self.configs[run]):
            signals = {k: v for k, v in signals.items() if k not in ("skipped", "z_clipped")}
        return self.inner.label(run, signals)

    def steer(
        self, step: Tensor, grads: Tensor, loss_N1: Tensor, hyper: Hyper
    ) -> tuple[Hyper, Tensors]:
        """Returns `hyper` with any skip and any tighter clip, and which runs got them."""
        history, norm = self.state["guard.history"], gradient_norm(grads, hyper)
        latest = torch.stack([loss_N1, norm], 1)
        skip = (self.skips & _is_outlier(latest, history, step)) | (hyper.taken == 0)
        is_slot = torch.arange(WINDOW, device=step.device) == (step - 1) % WINDOW
        history.copy_(torch.where(is_slot, latest, history))
        limit = torch.where(self.zclips, self._zclip_limit(step, norm), torch.inf)

        # Bias correction counts the steps that were taken.
        skipped = self.state["guard.skipped"].add_(skip)
        count = (step - skipped).clamp(min=1)
        bias1, bias2 = (
            torch.where(skipped > 0, -torch.expm1(count * torch.log1p(-complement)), bias)
            for complement, bias in (
                (hyper.beta1_complement, hyper.bias1),
                (hyper.beta2_complement, hyper.bias2),
            )
        )
        taken = (~skip).float()
        hyper = hyper._replace(
            clip=hyper.clip.minimum(limit), taken=taken, bias1=bias1, bias2=bias2
        )
        return hyper, {"skipped": skip[:, 0], "z_clipped": limit[:, 0] < torch.inf}

    def _zclip_limit(self, step: Tensor, norm: Tensor) -> Tensor:
        moments, warming_up = self.state["guard.norm_moments"], step <= ZCLIP_WARMUP
        mean, variance = moments.split(1, dim=1)
        z = (norm - mean) / (variance.sqrt() + 1e-6)
        limit = mean + ZCLIP_THRESHOLD**2 * variance.sqrt() / z
        limit = torch.where((z > ZCLIP_THRESHOLD) & ~warming_up, limit, torch.inf)
        held = norm.minimum(limit)
        mean = mean.lerp(held, 1 - ZCLIP_ALPHA)
        variance = variance.lerp((held - mean).square(), 1 - ZCLIP_ALPHA)
        so_far = torch.cat(_moments(self.state["guard.history"][:, 1], step, correction=0), 1)
        moments.copy_(torch.where(warming_up, so_far, torch.cat([mean, variance], 1).double()))
        return limit


class StableAdamW(AdamW):
    """Divides each tensor's LR by max(1, RMS of gradient / sqrt(v)), in the runs that ask."""

    def __init__(
        self,
        configs: Sequence[Config],
        model: Model,
        params: Tensor,
        rule: UpdateRule | None = None,
    ) -> None:
        super().__init__(configs, model, params, rule)
        self.clips_updates = _column(configs, "update_clip", params.device)

    def lr_factors(self, grads: Tensor, hyper: Hyper) -> Tensor:
        squares = clipped(grads, hyper).square()
        second = self.state["second_moment"].lerp(squares, hyper.beta2_complement) / hyper.bias2
        ratios = squares / second.maximum(hyper.eps**2).clamp(min=TINY)
        factors = torch.ones_like(grads)
        for name, where in self.layout.slices.items():
            if name not in self.rule_names:
                rms = ratios[:, where].mean(1, keepdim=True).sqrt()
                factors[:, where] = torch.where(self.clips_updates, 1 / rms.clamp(min=1), 1)
        return factors if self.group_factors is None else factors * self.group_factors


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
