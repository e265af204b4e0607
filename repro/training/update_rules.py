"""Rules for how the blocks' matrices move. All other weights follow AdamW."""

import math

from torch import Tensor

from repro.config.schema import OptimConfig

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
ADAMW_UPDATE_RMS = 0.2


class UpdateRule:
    """AdamW, and the base of every rule."""

    def __init__(self, optim: OptimConfig) -> None:
        self.momentum: float | None = None
        """The decay of the matrices' first moment, if it is not beta1."""

    def direction(self, grad: Tensor, first_moment: Tensor, adam: Tensor) -> Tensor:
        """Returns a matrix's step before the LR, as [runs, rows, columns]. Runs must not mix."""
        return adam

    def mup_factor(self, base_over_width: float) -> float:
        """Returns what muParam multiplies the matrices' LR by."""
        return base_over_width


class Muon(UpdateRule):
    """Orthogonalises each matrix's momentum."""

    momentum: float

    def __init__(self, optim: OptimConfig) -> None:
        self.momentum = optim.muon_momentum

    def direction(self, grad: Tensor, first_moment: Tensor, adam: Tensor) -> Tensor:
        # Sized like an AdamW update, so that the two share one LR grid (as in Kimi K2).
        size = ADAMW_UPDATE_RMS * math.sqrt(max(grad.shape[1:]))
        return size * orthogonalise(grad.lerp(first_moment, self.momentum))

    def mup_factor(self, base_over_width: float) -> float:
        """Returns a square root, which keeps the step's spectral norm from growing with width."""
        return math.sqrt(base_over_width)


RULE_CLASSES = {"adamw": UpdateRule, "muon": Muon}


def orthogonalise(matrices: Tensor) -> Tensor:
    """Applies Muon's quintic Newton-Schulz iteration to [N, rows, columns]."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.mT if tall else x
