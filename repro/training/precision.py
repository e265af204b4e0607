"""The number formats in which a run can train. `train.precision` names one."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    """Matmuls take their inputs in `dtype`. Weights, norms, softmaxes and the update stay fp32."""

    dtype: torch.dtype

    @property
    def is_mixed(self) -> bool:
        return self.dtype != torch.float32

    @property
    def needs_bf16(self) -> bool:
        return self.dtype == torch.bfloat16

    def autocast(self, device_type: str) -> torch.autocast:
        """Gives this precision to a model that does not cast by itself."""
        dtype = self.dtype if self.is_mixed else None
        return torch.autocast(device_type, dtype, enabled=self.is_mixed, cache_enabled=False)


FP32, BF16 = Precision(torch.float32), Precision(torch.bfloat16)
PRECISIONS = {"fp32": FP32, "bf16": BF16}
