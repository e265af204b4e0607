"""Trains every cell that is not yet finished, and reports the speed."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import harmonic_mean

from repro.analysis.names import names_in_sweep
from repro.store.records import Record
from repro.store.run_folder import RunFolder
from repro.sweep.cells import Cell
from repro.sweep.compile_ahead import compiling_ahead, plan_helpers
from repro.sweep.machine import peak_flops, this_machine
from repro.sweep.pool import run_in_pool
from repro.sweep.progress import Progress
from repro.sweep.signals import stop_signals
from repro.sweep.stacking import Worker
from repro.text import counted
from repro.tracking.launch import mirrored

log = logging.getLogger(__name__)


def unfinished(stacks: Sequence[Sequence[Cell]]) -> list[list[Cell]]:
    left = ([cell for cell in stack if not cell.folder.result().is_finished] for stack in stacks)
    return [stack for stack in left if stack]


def execute(
    stacks: Sequence[Sequence[Cell]], workers: Sequence[Worker], is_trial: bool = False
) -> None:
    """Trains the stacks. Outcomes go to the run folders, and only an interruption raises.

    `is_trial` marks a command's only run, which stands for the command in a sweep of wandb's.
    """
    cells = [cell for stack in stacks for cell in stack]
    names = names_in_sweep(cell.folder for cell in cells)
    queue = [[replace(c, name=names[c.folder]) for c in stack] for stack in unfinished(stacks)]
    if not any(cell.config.run.in_search for cell in cells):  # a search announces its own rounds
        finished = len(cells) - sum(map(len, queue))
        log.info("%s, %d already finished.", counted(len(cells), "run"), finished)
    workers = workers[: len(queue)]
    helpers = plan_helpers(queue, workers, this_machine()) if queue else []
    progress = Progress(cells, queue, len(workers))

    with (
        stop_signals() as stop,
        mirrored(list({cell.folder: cell.config.wandb for cell in cells}.items()), is_trial),
        compiling_ahead(helpers) as start_helpers,
        progress.shown(),
    ):

        def on_progress(name: str, step: int) -> None:
            progress.note(name, step)
            # No sooner, or a helper could take a GPU that admits only one process.
            if progress.stacks_begun >= len(workers):
                start_helpers()

        # A GPU's fault spoils a whole process, so even its only worker gets one.
        if len(workers) > 1 or any(worker.gpu is not None for worker in workers):
            run_in_pool(queue, workers, stop, on_progress)
        else:
            from repro.sweep.runner import run_stack

            while queue:
                left = run_stack(queue.pop(0), workers[0], stop, on_progress)
                queue = [*left.crashed, *queue, *left.busy]


def speeds(folders: Iterable[RunFolder]) -> list[Record]:
    """Returns one worker's tokens a second and its MFU, for each model size and device."""
    groups = defaultdict(list)
    for folder in folders:
        origin, header = folder.result().provenance, folder.header()
        if header and origin.get("tokens_per_second"):
            precision = header.settings["train.precision"]
            key = header.facts["size"], origin["flops_per_token"], origin["device"], precision
            groups[key].append(origin["tokens_per_second"])
    found = []
    for (size, flops_per_token, device, precision), rates in sorted(groups.items()):
        rate, peak = harmonic_mean(rates), peak_flops(device, precision)
        mfu = peak and rate * flops_per_token / peak
        found.append({"size": size, "device": device, "tokens_per_second": rate, "mfu": mfu})
    return found


def log_speeds(folders: Iterable[RunFolder]) -> None:
    for speed in speeds(folders):
        mfu = f", {speed['mfu']:.1%} MFU" if speed["mfu"] else ""
        log.info(
            "The model of %s parameters trained at %s tokens/s on each worker (%s%s).",
            f"{speed['size']:,}", f"{speed['tokens_per_second']:,.0f}", speed["device"], mfu,
        )  # fmt: skip
