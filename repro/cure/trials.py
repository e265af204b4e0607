"""Plans the runs of a cure or a rescue, in the order in which a budget buys them.

A cure trains from step 0. A rescue shares the run's past, and changes something from one step on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repro.analysis.events import SPIKE_REACH
from repro.config.overrides import with_overrides
from repro.cure.case import Case
from repro.cure.remedies import Remedy, from_the_start, in_mid_run
from repro.cure.scoring import spiked_while_memorising
from repro.errors import UserError
from repro.hashing import digest
from repro.store.checkpoint import (
    SNAPSHOT,
    has_checkpoint,
    read_snapshot,
    save_checkpoint,
    saved_steps,
)
from repro.store.run_folder import LOGS, RunFolder
from repro.sweep.cells import Cell, make_cells
from repro.sweep.costs import step_flops
from repro.sweep.machine import this_machine
from repro.sweep.runtime import compiled_marker

REMEDY, REFERENCE, REPEAT = "remedy", "reference", "repeat"
NO_CHANGE = Remedy("no change", ())
LOWER_LRS = (10, 3, 30)
# In a shorter run, compiling each of the trials' programs takes longer than it saves.
CPU_FLOPS_WORTH_COMPILING, GPU_STEPS_WORTH_COMPILING = 3e12, 2000


@dataclass(frozen=True)
class Trial:
    """One run of the experiment: a remedy, a reference at a lower LR, or an unchanged repeat."""

    role: str
    remedy: Remedy
    cell: Cell
    from_step: int = 0
    source: RunFolder | None = None
    """For a branch, the run that has its snapshot and its logs until then."""
    threads: int | None = None
    """Set if it must round as the run did, and so trains apart, in its cell's `stack_width`."""

    @property
    def is_finished(self) -> bool:
        return self.cell.folder.result().is_finished

    @property
    def steps(self) -> int:
        return self.cell.config.train.steps - self.from_step


def plan_cure(case: Case) -> list[Trial]:
    remedies = make_trials(case, REMEDY, from_the_start(case))
    of_causes = [trial for trial in remedies if trial.remedy.cause]
    others = [trial for trial in remedies if not trial.remedy.cause]
    lower, repeat = references(case), make_trials(case, REPEAT, [NO_CHANGE])
    return [*of_causes[:1], *lower[:1], *of_causes[1:], *repeat, *lower[1:], *others]


def references(case: Case) -> list[Trial]:
    """Adds runs at lower LRs if the sweep has none. They set the goal, and are no remedies."""
    if case.has_lower_lr or spiked_while_memorising(case):
        return []
    lower = [Remedy("a lower LR", (f"optim.lr={case.run.lr / by:.3g}",)) for by in LOWER_LRS]
    return make_trials(case, REFERENCE, lower)


def make_trials(
    case: Case, role: str, remedies: Sequence[Remedy], from_step: int = 0
) -> list[Trial]:
    """Makes a trial of each remedy. One that the sweep has trained already is taken from there."""
    config, steps = case.config, case.config.train.steps - from_step
    if config.run.device == "cpu":
        pays = steps * step_flops(config, case.cell.corpus.vocab_size) > CPU_FLOPS_WORTH_COMPILING
    else:
        pays = steps >= GPU_STEPS_WORTH_COMPILING
    config = replace(config, run=replace(config.run, compile=config.run.compile and pays))
    if from_step:
        config = replace(config, out_dir=str(Path(config.out_dir, f"from-{from_step}")))
    cells = make_cells(
        [with_overrides(config, remedy.overrides) for remedy in remedies], this_machine()
    )
    if width := _compiled_width(case):
        cells = [_compiled_like_the_run(cell, case, width) for cell in cells]
    in_sweep = {} if from_step else {peer.path.name: peer for peer in case.peers}
    return [
        Trial(
            role, remedy, replace(c, folder=in_sweep.get(c.folder.path.name, c.folder)), from_step
        )
        for remedy, c in zip(remedies, cells, strict=True)
    ]


def _compiled_width(case: Case) -> int | None:
    """Returns the width of the run's stack, if the cache still holds its compiled code."""
    run, origin = case.config.run, case.folder.result().provenance
    width = origin.get("stack_size", 0)
    wanted = run.compile and width and run.stack_size in (None, width)
    return width if wanted and compiled_marker(case.cell, width).exists() else None


def _compiled_like_the_run(cell: Cell, case: Case, width: int) -> Cell:
    """Lets a trial reuse the run's compiled code, if they differ only in numbers."""
    if (
        replace(cell, config=replace(cell.config, run=case.config.run)).program_key
        != case.cell.program_key
    ):
        return cell
    run = replace(case.config.run, stack_size=width)
    return replace(cell, config=replace(cell.config, run=run))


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
