"""Where each parameter lies in a run's one flat vector."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# BLAS rounding can depend on alignment, so every tensor of every run starts on 64 bytes.
ALIGNMENT = 16


class Layout:
    """Maps a model's named parameters to slices of one vector, and back."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.shapes = {name: tuple(tensor.shape) for name, tensor in parameters.items()}
        self.slices: dict[str, slice] = {}
        self._sections: list[int] = []
        for name, tensor in parameters.items():
            start, count = sum(self._sections), tensor.numel()
            self.slices[name] = slice(start, start + count)
            self._sections += [count, -count % ALIGNMENT]
        self.length = sum(self._sections)
        self.count = sum(self._sections[::2])
        self.frozen = [name for name, tensor in parameters.items() if not tensor.requires_grad]

    @classmethod
    def of(cls, model: nn.Module) -> "Layout":
        return cls(dict(model.named_parameters()))

    def mask(self, names: Iterable[str], device: torch.device) -> Tensor:
        mask = torch.zeros(self.length, dtype=torch.bool)
        for name in names:
            mask[self.slices[name]] = True
        return mask.to(device)

    def aligned(self, name: str) -> slice:
        """Returns where a tensor and its padding lie, in units of ALIGNMENT."""
        where = self.slices[name]
        return slice(where.start // ALIGNMENT, -(-where.stop // ALIGNMENT))

    def flatten(self, parameters: Mapping[str, Tensor]) -> Tensor:
        flat = torch.zeros(self.length)
        for name, where in self.slices.items():
            flat[where] = parameters[name].detach().flatten()
        return flat

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Returns named views of [..., length], which keep the leading dimensions."""
        pieces = flat.split(self._sections, dim=-1)[::2]
        return {
            name: piece.view(*flat.shape[:-1], *shape)
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }

    def unpack(
        self, flat: Tensor, dtypes: Mapping[str, torch.dtype], copy: bool
    ) -> dict[str, Tensor]:
        """Returns the weights for a forward pass, cast where `dtypes` names them."""
        if copy:
            weights = dict(zip(self.shapes, _Unpack.apply(flat, self, dtypes), strict=True))
        else:
            weights = self.views(flat)
            weights |= {name: weights[name].to(dtype) for name, dtype in dtypes.items()}
        return weights | {name: weights[name].detach() for name in self.frozen}


class _Unpack(torch.autograd.Function):
    """Copies each weight out of the flat vector. Its backward copies each gradient only once."""

    @staticmethod
    def forward(
        ctx: Any, flat: Tensor, layout: Layout, dtypes: Mapping[str, torch.dtype]
    ) -> tuple[Tensor, ...]:
        ctx.layout, ctx.flat = layout, flat.detach()
        views = layout.views(flat).items()
        return tuple(view.to(dtypes.get(name, flat.dtype), copy=True) for name, view in views)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        is_padded = ctx.layout.count < ctx.layout.length
        flat = (torch.zeros_like if is_padded else torch.empty_like)(ctx.flat)
        for view, grad in zip(ctx.layout.views(flat).values(), grads, strict=True):
            view.copy_(grad)
        return flat, None, None
