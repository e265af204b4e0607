"""Statistics of the query and key weights, and of the step that Adam gives any weights."""

import torch
from torch import Tensor

# Raises the product to the power 1,024, which leaves the top singular value within 0.1%.
SQUARINGS = 10

TINY = 1e-37


def measure_qk_weights(wq_DC: Tensor, wk_DC: Tensor) -> dict[str, Tensor]:
    """Measures weights given as [..., head dim, width].

    An SVD would wait for the device, and raise on NaN.
    """
    q_norm, k_norm = wq_DC.norm(dim=(-2, -1)), wk_DC.norm(dim=(-2, -1))
    q, k = wq_DC / q_norm[..., None, None], wk_DC / k_norm[..., None, None]
    # Its eigenvalues are the squared singular values of q^T k, and it is only D x D.
    product = (q @ q.mT) @ (k @ k.mT)
    total = _trace(product)
    power = product / total[..., None, None]
    for _ in range(SQUARINGS):
        power = power @ power
        power = power / _trace(power)[..., None, None]
    top = (product * power.mT).sum((-2, -1))
    scale = q_norm * k_norm
    return {
        "wq_norm": q_norm,
        "wk_norm": k_norm,
        "qk_top_singular": torch.where(scale == 0, 0, scale * top.sqrt()),
        "qk_stable_rank": total / top,
    }


def _trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1).sum(-1)


def adam_step(
    grad: Tensor,
    first_moment: Tensor,
    second_moment: Tensor,
    bias1: Tensor | float,
    bias2: Tensor | float,
    eps: Tensor | float,
) -> tuple[Tensor, Tensor]:
    """Returns each weight's step before the LR, and its squared gradient over the second moment.

    The moments already hold `grad`, and a bias is 1 - beta^step.
    """
    second = second_moment / bias2
    return first_moment / (bias1 * (second.sqrt() + eps)), grad_over_v(grad, second)


def grad_over_v(grad: Tensor, corrected_second_moment: Tensor) -> Tensor:
    """Is near 1 while Adam's second moment keeps up with the gradient, and above where it lags."""
    return grad * grad / (corrected_second_moment + TINY)


def lost_to_rounding(weights: Tensor, change: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the size of each change that is too small to move its weight in `dtype`, else 0."""
    return change.abs() * ((weights + change).to(dtype) == weights)


def relative_step(step: Tensor, matrix: Tensor) -> Tensor:
    """Returns the ratio of their Frobenius norms, for [..., rows, columns]."""
    return step.norm(dim=(-2, -1)) / matrix.norm(dim=(-2, -1))
