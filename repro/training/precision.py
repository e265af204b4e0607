"""The number formats in which a run can train. `train.precision` names one."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    """Matmuls take their inputs in `dtype`. Norms and softmaxes are computed in fp32."""

    dtype: torch.dtype
    rounds_weights: bool = False
    """Whether the weights, the residual stream, gradients and moments are in `dtype` too."""

    @property
    def is_mixed(self) -> bool:
        return self.dtype != torch.float32

    @property
    def needs_bf16(self) -> bool:
        return self.dtype == torch.bfloat16

    @property
    def scales_loss(self) -> bool:
        return self.dtype == torch.float16

    def autocast(self, device_type: str) -> torch.autocast:
        """Gives this precision to a model that does not cast by itself."""
        dtype = self.dtype if self.is_mixed else None
        return torch.autocast(device_type, dtype, enabled=self.is_mixed, cache_enabled=False)


FP32, BF16 = Precision(torch.float32), Precision(torch.bfloat16)
PRECISIONS = {
    "fp32": FP32,
    "bf16": BF16,
    "fp16": Precision(torch.float16),
    "bf16_true": Precision(torch.bfloat16, rounds_weights=True),
}
