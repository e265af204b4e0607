"""Adam's signals, for our optimiser and for anyone's."""

from torch import Tensor

TINY = 1e-37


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
    return first_moment / (bias1 * (second.sqrt() + eps)), grad * grad / (second + TINY)


def relative_step(step: Tensor, matrix: Tensor) -> Tensor:
    """Returns the ratio of their Frobenius norms, for [..., rows, columns]."""
    return step.norm(dim=(-2, -1)) / matrix.norm(dim=(-2, -1))
