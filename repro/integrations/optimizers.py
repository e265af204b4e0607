"""Reads what it can from anyone's optimisers, and changes nothing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from repro.custom.run_optimizer import steps_as_adam
from repro.probes.weights import adam_step, lost_to_rounding, relative_step
from repro.store.records import OptimizerFacts, Record

Optimizers = Optimizer | Sequence[Optimizer]

# Their wrappers pass a step on as it is. Others, such as Lookahead, change it.
WRAPPING_PACKAGES = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


@dataclass
class Signals:
    row: Record = field(default_factory=dict)
    """For metrics.jsonl."""
    probe: Record = field(default_factory=dict)
    """For attention.jsonl, with the whole model as one layer."""
    facts: OptimizerFacts | None = None
    lacks: str = ""


@torch.no_grad()
def read_optimizers(given: Optimizers, names: Mapping[int, str], per_matrix: bool) -> Signals:
    """Measures the step that the optimisers have just taken.

    `names` are by a parameter's id. Waits for the device once.
    """
    optimizers = [unwrapped(o) for o in (given if isinstance(given, Sequence) else [given])]
    about: Record = {"names": [type(optimizer).__name__ for optimizer in optimizers]}
    row: Record = {"lr": max(float(g.get("lr") or 0) for o in optimizers for g in o.param_groups)}
    tensors, sums = [], []
    for name, parameter, group, state in _with_gradients(optimizers, names):
        grad = _local(parameter.grad)
        is_adam = bool(state)
        values = [_square_sum(grad), *grad.new_zeros(5)]
        if is_adam:
            (beta1, beta2), step = group["betas"], state["step"]
            second_moment = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
            about |= {"beta1": float(beta1), "beta2": float(beta2), "eps": float(group["eps"])}
            update, ratio = adam_step(
                grad, _local(state["exp_avg"]), _local(second_moment),
                1 - beta1**step, 1 - beta2**step, group["eps"],
            )  # fmt: skip
            values[1:3] = _square_sum(update), ratio.sum()
            if parameter.dtype.itemsize < 4:
                change = -group["lr"] * update
                lost = lost_to_rounding(_local(parameter), change, parameter.dtype)
                values[4:] = lost.sum(), change.abs().sum()
            if parameter.dtype == torch.float16:
                row["eps_in_dtype"] = float(np.float16(group["eps"]))
            if per_matrix and grad.ndim == 2:
                values[3] = group["lr"] * relative_step(update, _local(parameter))
        tensors.append((name, grad.numel(), grad.ndim == 2, group["eps"] if is_adam else None))
        sums.append(torch.stack(values))
    if not sums:
        return Signals(
            row, lacks="it has no gradients. Pass it after step() and before zero_grad()"
        )

    rows = torch.stack([values.to(sums[0].device) for values in sums]).tolist()
    grad_rms = math.sqrt(sum(values[0] for values in rows) / sum(size for _, size, *_ in tensors))
    if not math.isfinite(grad_rms):
        # GradScaler skips such a step, and the state is that of an earlier one.
        return Signals(row)
    row["grad_rms"] = grad_rms
    if intended := sum(values[5] for values in rows):
        row["lost_updates"] = sum(values[4] for values in rows) / intended
    signals = Signals(row, {"grad_rms": [grad_rms]}, OptimizerFacts(**about))
    count = updates = ratios = over_eps = 0.0
    stale, steps = {}, {}
    for (name, size, is_matrix, eps), (grads, update_sum, ratio_sum, moved, *_) in zip(
        tensors, rows, strict=True
    ):
        if eps is not None:
            count, updates, ratios = count + size, updates + update_sum, ratios + ratio_sum
            over_eps += grads / eps**2 if eps else math.inf
            if is_matrix:
                stale[name], steps[name] = ratio_sum / size, moved
    if not count:
        signals.lacks = "it is not torch's Adam or AdamW, so only the gradient's size is recorded"
        return signals
    update_rms = math.sqrt(updates / count)
    signals.row |= {"update_rms": update_rms, "grad_over_v": ratios / count}
    signals.probe |= {"grad_over_eps": [math.sqrt(over_eps / count)], "update_rms": [update_rms]}
    if stale:
        stalest = max(stale, key=stale.__getitem__)
        signals.row |= {"max_grad_over_v": stale[stalest], "stalest": stalest}
        signals.probe |= {"matrix_grad_over_v": stale, "relative_step": steps}
    return signals


def unwrapped(optimizer: Any) -> Any:
    """Returns the optimiser that a training framework has wrapped, or the one given."""
    while any(c.__module__.split(".")[0] in WRAPPING_PACKAGES for c in type(optimizer).__mro__):
        if not hasattr(optimizer, "optimizer"):
            break
        optimizer = optimizer.optimizer
    return optimizer


def _with_gradients(
    optimizers: Sequence[Optimizer], names: Mapping[int, str]
) -> Iterator[tuple[str, Any, Record, Record]]:
    """Yields each parameter with its name, its group and Adam's state, if Adam trains it."""
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    for number, (optimizer, group) in enumerate(groups):
        states = optimizer.state if steps_as_adam(optimizer) else {}
        for index, parameter in enumerate(group["params"]):
            grad = parameter.grad
            if grad is not None and not grad.is_sparse and _shard(grad).numel():
                given = group["param_names"][index] if "param_names" in group else None
                name = names.get(id(parameter), given or f"group{number}.{index}")
                yield name, parameter, group, states.get(parameter, {})


def _shard(tensor: Any) -> Tensor:
    """Returns this rank's part. A collective would hang when only one rank records."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _local(tensor: Tensor) -> Tensor:
    return _shard(tensor).float()


def _square_sum(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor).square()
