"""Captures a whole training step as one CUDA graph, and checks a replay before it is trusted."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

Outputs = TypeVar("Outputs")
Step = Callable[[], Tensor]

# A replay runs the same kernels, so only the order of atomic additions can set it apart.
SIGNAL_TOLERANCE = 1e-3
# The state may be off by a share of what the step changed, and by fp32's rounding of its size.
CHANGE_TOLERANCE, ROUNDING = 1e-2, 1e-6


def checked_replay(
    step: Step, state: Sequence[Tensor], load_inputs: Callable[[int], None]
) -> Step | None:
    """Returns a function that replays `step`, or None if a replay gives another result.

    `step` has been compiled already. It changes `state` in place, and returns a row of
    signals for each run. `state` ends as it began, even if this raises.

    `load_inputs(n)` readies the n-th step from now. The graph is captured on the first and checked
    on the second, so a value that was frozen into it shows.
    """

    def rewind() -> None:
        for tensor, saved in zip(state, start, strict=True):
            tensor.copy_(saved)

    def outcome(run: Step) -> list[Tensor]:
        rewind()
        load_inputs(2)
        # A wait would spoil the capture, and PyTorch does not promise to recover from that.
        with _forbidding_waits():
            return [run(), *state]

    with on_side_stream():
        start = [tensor.clone() for tensor in state]
        try:
            expected = [tensor.clone() for tensor in outcome(step)]
            load_inputs(1)
            replay = record(step)
            return replay if _agree(outcome(replay), expected, start) else None
        finally:
            rewind()


def _agree(actual: list[Tensor], expected: list[Tensor], start: list[Tensor]) -> bool:
    """Compares two steps run by run, since a run with a high LR would hide another's error."""

    def size(x: Tensor) -> Tensor:
        return x.nan_to_num(0, 0, 0).reshape(len(x), -1).norm(dim=1)

    def is_close(got: Tensor, wanted: Tensor, before: Tensor) -> bool:
        # A run that goes non-finite must do so in the same places, and is compared on the rest.
        allowed = CHANGE_TOLERANCE * size(wanted - before) + ROUNDING * size(wanted)
        is_near = bool((size(got - wanted) <= allowed).all())
        return is_near and torch.equal(got.isfinite(), wanted.isfinite())

    states = zip(actual[1:], expected[1:], start, strict=True)
    return torch.allclose(
        actual[0], expected[0], SIGNAL_TOLERANCE, ROUNDING, equal_nan=True
    ) and all(is_close(*(x.float() for x in tensors)) for tensors in states)


def record(step: Callable[[], Outputs]) -> Callable[[], Outputs]:
    """Captures `step` without running it. Call it `on_side_stream`, after a warm-up there."""
    gc.collect()  # freeing an earlier stack's graph during the capture would spoil it
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        outputs = step()

    def replay() -> Outputs:
        graph.replay()
        return outputs

    return replay


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Returns one stream for each GPU, because cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)


@contextmanager
def on_side_stream() -> Iterator[None]:
    """Switches to a stream that can capture. Libraries must first warm up on that same stream."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # one stream cannot reuse the memory that another has freed
    try:
        with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
            yield
    finally:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


@contextmanager
def _forbidding_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
