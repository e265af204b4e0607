"""Plans the runs of an experiment, in the order in which a budget buys them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repro.config.overrides import with_overrides
from repro.cure.case import Case
from repro.cure.remedies import Remedy, from_the_start
from repro.cure.scoring import spiked_while_memorising
from repro.store.run_folder import RunFolder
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
