"""Plans a rescue: trials that share the run's past, and change something from one step on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from repro.analysis.causes import SPIKE_REACH
from repro.config.identity import digest
from repro.cure.case import Case
from repro.cure.remedies import in_mid_run
from repro.cure.trials import NO_CHANGE, REMEDY, REPEAT, Trial, make_trials, references
from repro.errors import UserError
from repro.store.checkpoint import (
    SNAPSHOT,
    has_checkpoint,
    read_snapshot,
    save_checkpoint,
    saved_steps,
)
from repro.store.run_folder import LOGS
from repro.sweep.cells import make_cells
from repro.sweep.machine import this_machine


def plan_rescue(case: Case, steps: Sequence[int] = ()) -> list[Trial]:
    """Lists the trials.

    The first replays the run unchanged, to make the snapshots that it did not keep.
    """
    last = case.folder.result().steps_done - 1
    if last < 1:
        raise UserError("The run ended at its first step, so nothing can branch. Drop --rescue.")
    if outside := [step for step in steps if not 1 <= step <= last]:
        raise UserError(f"--at {outside[0]} is outside the run. Choose a step from 1 to {last}.")
    kept = [s for s in saved_steps(case.folder, SNAPSHOT) if read_snapshot(case.folder, s)]
    onset, shown = _trouble(case, last)
    before = max((step for step in kept if step < onset), default=max(1, onset // 2))
    steps = sorted({*steps} or {before, shown, (shown + last) // 2})

    start = max((step for step in kept if step <= steps[0]), default=0)
    replay = _replay(case, start, tuple(step for step in steps if step not in kept))
    remedies = in_mid_run(case, batches_to_skip=shown - before + SPIKE_REACH)
    branches = [
        replace(trial, source=case.folder if step in kept else replay.cell.folder)
        for step in steps
        for trial in make_trials(case, REMEDY, remedies, step)
    ]
    return [replay, *references(case), *branches]


def _trouble(case: Case, last: int) -> tuple[int, int]:
    """Returns the steps of the first sign and of the loss's turn.

    Either may stand for the other.
    """
    turned = case.run.verdict.step if case.run.verdict else None
    onset = min([item.step for item in case.run.evidence] + [turned or last])
    if not (turned or case.run.evidence):
        onset = last // 4
    return onset, min(max(turned or 1, onset), last)


def _replay(case: Case, start: int, snapshot_steps: tuple[int, ...]) -> Trial:
    origin = case.folder.result().provenance
    run = replace(case.config.run, snapshot_steps=snapshot_steps)
    out_dir = Path(case.config.out_dir, f"replay-{digest([start, snapshot_steps])}")
    (cell,) = make_cells([replace(case.config, run=run, out_dir=str(out_dir))], this_machine())
    # Only the CPU repeats itself exactly, so only there is the stack's width worth its cost.
    cell = replace(cell, stack_width=origin.get("stack_size", 1) if run.device == "cpu" else 1)
    source = case.folder if start else None
    return Trial(REPEAT, NO_CHANGE, cell, start, source, origin.get("threads", 1))


def copy_history(trial: Trial) -> bool:
    """Makes a registered branch look like a run that was interrupted, for the trainer to resume.

    False if there is no snapshot to start from, as when the replay went non-finite before it.
    """
    folder, source = trial.cell.folder, trial.source
    if source is None or has_checkpoint(folder) or trial.is_finished:
        return True
    arrays, header = read_snapshot(source, trial.from_step), source.header()
    if arrays is None or header is None or (own := folder.header()) is None:
        return False
    folder.rewind({})
    folder.write_header(replace(own, init_loss=header.init_loss))
    for log in LOGS:
        folder.append(log, (row for row in source.read(log) if row["step"] <= trial.from_step))
    if (maps := source.head_maps()) is not None:
        folder.append_head_maps(maps[maps["step"] <= trial.from_step])
    save_checkpoint(folder, trial.from_step, arrays)
    return True
