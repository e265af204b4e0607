"""Statistics of the residual stream."""

from torch import Tensor


def measure_residual(x_BTC: Tensor) -> dict[str, Tensor]:
    power_C = x_BTC.square().mean((0, 1))
    power = power_C.mean()
    return {
        "activation_rms": power.sqrt(),
        "activation_max": x_BTC.abs().max(),
        # 1 if all channels are alike, and the width if one holds everything.
        "activation_kurtosis": (power_C / power).square().mean(),
    }
