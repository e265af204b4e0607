"""Decides how a stack goes on after a crash. Its runs always resume from their checkpoints."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from repro.sweep.cells import Cell
from repro.sweep.run_log import record_early_end
from repro.sweep.stacking import as_stack

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Crash:
    """Why a stack stopped."""

    summary: str
    traceback: str = ""
    source: Literal["kernel", "gpu", "other"] = "other"
    """The fused kernel, or the GPU: after its fault, every CUDA call of that process fails."""


class Leftovers(NamedTuple):
    """The stacks that a worker hands back, for the front and the back of the queue."""

    crashed: list[list[Cell]]
    busy: list[list[Cell]]
    """Those that another command is working on."""


def after_crash(cells: Sequence[Cell], crash: Crash) -> list[list[Cell]]:
    """Returns the stacks in which the unfinished runs go on.

    A GPU's fault does not say what caused it, so the kernel is given up first, and then the graph.
    Any other crash halves the stack, which frees memory and isolates the run at fault.
    """
    cells = [cell for cell in cells if not cell.folder.result().is_finished]
    if not cells:
        return []
    config = cells[0].config
    if crash.source != "other" and config.run.attention != "written_out":
        note = f"{crash.summary} The stack went on with eager attention."
        return [_fall_back(cells, note, attention="written_out")]
    if crash.source == "gpu" and config.tries_graph:
        note = f"{crash.summary} The stack went on without the CUDA graph."
        return [_fall_back(cells, note, cuda_graph=False)]
    if len(cells) == 1:
        record_early_end(cells[0], "failed", f"{crash.traceback}{crash.summary}\n")
        return []
    cells = _fall_back(cells, f"A stack of {len(cells)} had to split. {crash.summary}")
    middle = len(cells) // 2
    return [as_stack(cells[:middle]), as_stack(cells[middle:])]


def _fall_back(cells: Sequence[Cell], note: str, **changes: Any) -> list[Cell]:
    """Changes the cells' `run` settings, and notes why for their results."""
    log.warning(note)
    return [
        replace(
            cell,
            config=replace(cell.config, run=replace(cell.config.run, **changes)),
            fallbacks=(*cell.fallbacks, note),
        )
        for cell in cells
    ]
