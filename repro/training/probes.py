"""Measures an optimiser's update: in total at every step, and by block and matrix in a probe."""

from collections.abc import Iterable

import torch
from torch import Tensor

from repro.model.interface import Model
from repro.numerics import Tensors
from repro.probes.weights import relative_step
from repro.training.layout import ALIGNMENT, Layout
from repro.training.signals import Record


def sum_chunks(flat_NP: Tensor) -> Tensor:
    """Sums each ALIGNMENT neighbours. No chunk spans two tensors, so their sums follow cheaply."""
    return flat_NP.unflatten(1, (-1, ALIGNMENT)).sum(2)


class UpdateProbe:
    """Measures flat [N, P] tensors by the model's matrices."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.layout, parts = Layout.of(model), model.parts()
        sizes = {name: weight.numel() for name, weight in model.named_parameters()}
        known = {*parts.embeddings, *parts.block_matrices, *filter(None, [parts.head])}
        watched = known - set(self.layout.frozen) or set(parts.block_matrices)
        self.matrices = [name for name in sizes if name in watched]
        self._trained = float(self.layout.count - sum(sizes[name] for name in self.layout.frozen))
        self._sizes = torch.tensor([sizes[name] for name in self.matrices]).to(device)
        in_block = [[name in block for name in self.matrices] for block in parts.blocks]
        self._in_block = torch.tensor(in_block).to(device)

    def step_signals(self, norm_N1: Tensor, squares_N1: Tensor, ratios: Tensor | None) -> Tensors:
        """Takes the gradient norm, the update's sum of squares, and chunks of any `grad_over_v`."""
        signals = {
            "grad_norm": norm_N1[:, 0],
            "update_rms": (squares_N1[:, 0] / self._trained).sqrt(),
        }
        if ratios is not None:
            sums = [ratios[:, self.layout.aligned(name)].sum(1) for name in self.matrices]
            largest, where = (torch.stack(sums, 1) / self._sizes).max(1)
            signals["grad_over_v"] = ratios.sum(1) / self._trained
            signals["max_grad_over_v"], signals["stalest"] = largest, where
        return signals

    def layer_signals(
        self,
        params: Tensor,
        grads: Tensor,
        update: Tensor,
        change: Tensor,
        of_adam: tuple[Tensor, Tensor] | None,
    ) -> Tensors:
        """Returns signals for blocks as [N, L], and for matrices as [N, M].

        `change` is `update` times the LR. `of_adam` is `grad_over_v` and eps.
        """

        def by_matrix(flat: Tensor) -> list[Tensor]:
            views = self.layout.views(flat)
            return [views[name].flatten(2) for name in self.matrices]

        def sums(matrices: Iterable[Tensor]) -> Tensor:
            return torch.stack([matrix.sum((1, 2)) for matrix in matrices], 1)

        def block_means(sums_NM: Tensor) -> Tensor:
            sizes = (self._in_block * self._sizes).sum(1)
            return torch.where(self._in_block, sums_NM[:, None], 0).sum(2) / sizes

        relative_steps = map(relative_step, by_matrix(change), by_matrix(params))
        signals = {
            "grad_rms": block_means(sums(g * g for g in by_matrix(grads))).sqrt(),
            "update_rms": block_means(sums(u * u for u in by_matrix(update))).sqrt(),
            "relative_step": torch.stack(list(relative_steps), 1),
        }
        if of_adam is not None:
            ratios = sums(by_matrix(of_adam[0]))
            signals["grad_over_eps"] = signals["grad_rms"] / of_adam[1]
            signals["grad_over_v"] = block_means(ratios)
            signals["matrix_grad_over_v"] = ratios / self._sizes
        return signals

    def name_matrices(self, signals: Record) -> Record:
        """Puts the matrices' names in place of their positions."""
        named = dict(signals)
        if "stalest" in signals:
            named["stalest"] = self.matrices[signals["stalest"]]
        for key in signals.keys() & {"relative_step", "matrix_grad_over_v"}:
            named[key] = dict(zip(self.matrices, signals[key], strict=True))
        return named
