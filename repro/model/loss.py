"""The objective: cross-entropy, and the terms that are added to it.

Shapes in names: N runs, B sequences, T positions, M = B x T tokens, C width, V vocabulary.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from repro.numerics import Tensors, soft_cap, upcast

MAX_LOGITS_PER_RUN = 2**26


class Coefficients(NamedTuple):
    """The weight of each added term, as [N, 1]."""

    z_loss: Tensor
    mu_loss: Tensor
    logit_push: Tensor
    router_z: Tensor


@dataclass(frozen=True)
class Loss:
    """Scores the outputs of N runs."""

    dtype: torch.dtype
    """Of the head's matmul."""
    cap: float | None = None
    takes_logits: bool = False
    """Whether the model has applied its head already."""
    max_logits: int = MAX_LOGITS_PER_RUN
    """The most output logits that one run holds at once."""
    row_multiple: int = 1
    """The head is padded to a multiple of this many rows, for its matmul alone."""

    def objective(
        self,
        outputs_NBTC: Tensor,
        head_NVC: Tensor | None,
        targets_NBT: Tensor,
        signals: Tensors,
        weights: Coefficients,
    ) -> tuple[Tensor, Tensor]:
        """Returns what trains as [N], and the cross-entropy alone as [N, B]."""
        outputs, targets = outputs_NBTC.flatten(1, 2), targets_NBT.flatten(1)
        if head_NVC is None or self.takes_logits:
            loss_NM, log_z = cross_entropy(soft_cap(upcast(outputs), self.cap), targets)
        else:
            loss_NM, log_z = self.through_head(outputs, head_NVC.to(self.dtype), targets)
        per_token = loss_NM + (weights.z_loss * log_z + weights.logit_push) * log_z
        total = per_token.mean(1)
        if head_NVC is not None:
            total = total + (weights.mu_loss * upcast(head_NVC).mean(1).square()).sum(1)
        if "aux_loss" in signals:
            total = total + signals["aux_loss"]
        if "router_z" in signals:
            total = total + weights.router_z[:, 0] * signals["router_z"]
        return total, loss_NM.detach().view_as(targets_NBT).mean(2)

    def through_head(
        self, hidden_NMC: Tensor, head_NVC: Tensor, targets_NM: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Applies the head and `cross_entropy`, to a slice of the tokens at a time."""
        vocab_size = head_NVC.shape[1]
        if padding := -vocab_size % self.row_multiple:
            head_NVC = F.pad(head_NVC, (0, 0, 0, padding))

        def score(hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return cross_entropy(output_logits(hidden, head, self.cap, vocab_size), targets)

        size = max(1, self.max_logits // vocab_size)
        if size >= targets_NM.shape[1]:
            return score(hidden_NMC, head_NVC, targets_NM)
        # The backward pass recomputes each slice's logits rather than keeping them.
        parts = [
            checkpoint(score, x, head_NVC, y, use_reentrant=False, preserve_rng_state=False)
            for x, y in zip(hidden_NMC.split(size, 1), targets_NM.split(size, 1), strict=True)
        ]
        return torch.cat([part[0] for part in parts], 1), torch.cat([part[1] for part in parts], 1)


def output_logits(
    hidden: Tensor, head: Tensor, cap: float | None, vocab_size: int | None = None
) -> Tensor:
    """Applies the head. Its rows beyond `vocab_size` are padding."""
    return soft_cap(upcast((hidden.to(head.dtype) @ head.mT)[..., :vocab_size]), cap)


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's loss and log Z."""
    # Subtracting the maximum first keeps the loss exact when all logits have drifted far from 0.
    top = logits.detach().amax(-1, keepdim=True)
    shifted = logits - top
    log_sum = shifted.exp().sum(-1).log()
    # Unlike `gather`, this has a gradient that fuses with the softmax's.
    vocabulary = torch.arange(logits.shape[-1], device=logits.device, dtype=torch.int32)
    is_target = vocabulary == targets.int()[..., None]
    return log_sum - torch.where(is_target, shifted, 0.0).sum(-1), log_sum + top[..., 0]
