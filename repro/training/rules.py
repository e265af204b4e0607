"""How the blocks' matrices are updated. Each optimiser is one class; the rest is always AdamW."""

import math

from torch import Tensor

from repro.config.schema import OptimConfig
from repro.config.sources import load

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
ADAMW_UPDATE_RMS = 0.2


class UpdateRule:
    """AdamW, and the base of every rule."""

    def __init__(self, optim: OptimConfig) -> None:
        self.momentum: float | None = None
        """The decay of the matrices' first moment, if it is not beta1."""

    def direction(self, grad: Tensor, first_moment: Tensor, adam: Tensor) -> Tensor:
        """One matrix's step before the LR. All are [runs, rows, columns]; runs must not mix."""
        return adam

    def mup_factor(self, base_over_width: float) -> float:
        """What muParam multiplies the matrices' LR by."""
        return base_over_width


class Muon(UpdateRule):
    momentum: float

    def __init__(self, optim: OptimConfig) -> None:
        self.momentum = optim.muon_momentum

    def direction(self, grad: Tensor, first_moment: Tensor, adam: Tensor) -> Tensor:
        # Sized like an AdamW update, so that the two share one LR grid (as in Kimi K2).
        size = ADAMW_UPDATE_RMS * math.sqrt(max(grad.shape[1:]))
        return size * orthogonalise(grad.lerp(first_moment, self.momentum))

    def mup_factor(self, base_over_width: float) -> float:
        """The step's spectral norm must not grow with width, and at that size it is a root."""
        return math.sqrt(base_over_width)


BY_NAME = {"adamw": UpdateRule, "muon": Muon}


def make_rule(optim: OptimConfig) -> UpdateRule:
    return (BY_NAME.get(optim.name) or load(optim.name, "optim.name", UpdateRule))(optim)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Muon's quintic Newton-Schulz iteration on [N, rows, columns]."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.mT if tall else x
