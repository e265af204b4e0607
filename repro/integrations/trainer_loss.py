"""Gets a step's mean loss from what a transformers Trainer's `training_step` returns.

The Trainer adds these up and averages them over its ranks. It gives the loss a count of the whole
batch's targets, and takes it on trust that the loss divides by it. BERT's and many of users' own
are means over a micro-batch instead, so the Trainer logs a multiple of the loss.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

# What DDP and FSDP do to every input on its way to the model.
IN_TRANSIT = ("get", "to", "is_floating_point", "record_stream")


class LossScale(TorchFunctionMode):
    """Sees how the loss is scaled in one eager `training_step`, and takes its count of targets."""

    def __init__(self, num_items_in_batch: object = None, **_: object) -> None:
        super().__init__()
        self._counts = [num_items_in_batch] if isinstance(num_items_in_batch, Tensor) else []
        # The use of a plain number cannot be seen.
        self._uses_count = num_items_in_batch is not None and not self._counts
        self._is_averaged, self._factor = False, 1

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        if any(x is count for x in (*args, *kwargs.values()) for count in self._counts):
            self._uses_count |= name not in IN_TRANSIT
            if name == "to" and result is not args[0]:
                self._counts.append(result)
        elif len(args) == 2 and type(args[1]) is int:
            caller = sys._getframe(1)
            if name in ("div", "truediv", "idiv") and caller.f_code.co_name == "training_step":
                self._is_averaged = True
            elif name in ("mul", "imul") and _is_the_trainers(caller):
                self._factor = args[1]
        return result

    def excess(self, micro_batches: int) -> int:
        """Returns the ratio of the Trainer's sum over so many micro-batches to their mean loss."""
        if self._uses_count:
            return 1
        return self._factor * (1 if self._is_averaged else micro_batches)


def _is_the_trainers(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "transformers.trainer"


@contextmanager
def counting_own_targets(trainer: Any) -> Iterator[None]:
    """Gives a user's `compute_loss_func` the count of one micro-batch, so that it returns a mean.

    The Trainer's own count would wait for the other ranks.
    """
    own = trainer.compute_loss_func

    def counted(outputs: Any, labels: Tensor | None, **_: object) -> Any:
        count = None if labels is None else labels.ne(-100).sum()
        return own(outputs, labels, num_items_in_batch=count)

    trainer.compute_loss_func = own and counted
    try:
        yield
    finally:
        trainer.compute_loss_func = own


class RollCall:
    """Tells whether every rank has the callback. Otherwise, gathering the losses would hang."""

    def __init__(self) -> None:
        self._store = dist.group.WORLD.get_group_store() if dist.group.WORLD else None
        if self._store is not None:
            self._store.set(f"repro/{dist.get_rank()}", "here")

    def is_complete(self) -> bool:
        """Call it after a backward pass, which no rank ends before all have begun training."""
        if self._store is None:
            return True
        return self._store.check([f"repro/{rank}" for rank in range(dist.get_world_size())])

    def leave(self) -> None:
        if self._store is not None:
            self._store.delete_key(f"repro/{dist.get_rank()}")
