"""Cross-entropy over a large vocabulary, a slice of the tokens at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from repro.numerics import soft_cap, upcast

MAX_LOGITS_PER_RUN = 2**26


def output_logits(
    hidden: Tensor, head: Tensor, cap: float | None, vocab_size: int | None = None
) -> Tensor:
    """Rows of the head beyond `vocab_size` are padding."""
    return soft_cap(upcast((hidden.to(head.dtype) @ head.mT)[..., :vocab_size]), cap)


def token_losses(
    hidden_NMC: Tensor,
    head_NVC: Tensor,
    targets_NM: Tensor,
    cap: float | None,
    max_logits: int = MAX_LOGITS_PER_RUN,
    row_multiple: int = 1,
) -> tuple[Tensor, Tensor]:
    """Cross-entropy and log Z of each of N runs' M tokens.

    The head is padded to a multiple of `row_multiple` rows for its matmul alone.
    """
    vocab_size = head_NVC.shape[1]
    if padding := -vocab_size % row_multiple:
        head_NVC = F.pad(head_NVC, (0, 0, 0, padding))

    def losses(hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return logit_losses(output_logits(hidden, head, cap, vocab_size), targets)

    chunk = max(1, max_logits // vocab_size)
    if chunk >= targets_NM.shape[1]:
        return losses(hidden_NMC, head_NVC, targets_NM)
    # The backward pass recomputes each slice's logits rather than keeping them.
    parts = [
        checkpoint(losses, hidden, head_NVC, targets, use_reentrant=False, preserve_rng_state=False)
        for hidden, targets in zip(
            hidden_NMC.split(chunk, 1), targets_NM.split(chunk, 1), strict=True
        )
    ]
    return torch.cat([part[0] for part in parts], 1), torch.cat([part[1] for part in parts], 1)


def logit_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    # Subtracting the maximum first keeps the loss exact when all logits have drifted far from 0.
    top = logits.detach().amax(-1, keepdim=True)
    shifted = logits - top
    log_sum = shifted.exp().sum(-1).log()
    # Unlike `gather`, this has a gradient that fuses with the softmax's.
    vocabulary = torch.arange(logits.shape[-1], device=logits.device, dtype=torch.int32)
    is_target = vocabulary == targets.int()[..., None]
    return log_sum - torch.where(is_target, shifted, 0.0).sum(-1), log_sum + top[..., 0]
