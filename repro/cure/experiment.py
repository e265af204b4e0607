"""Trains an experiment's trials, and turns their folders into its result."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from repro.analysis.series import losses
from repro.cure.case import Case, best_of, final_loss, stored_settings
from repro.cure.scoring import Scale, conclude, conclude_rescue, make_scale, removes
from repro.cure.trials import REFERENCE, REMEDY, REPEAT, Trial, copy_history
from repro.store.outcome import DIVERGED
from repro.store.records import Record
from repro.store.run_folder import METRICS
from repro.sweep import run_log
from repro.sweep.cells import Cell
from repro.sweep.local import LocalRunner
from repro.sweep.worker import Worker


class TrialRunner(LocalRunner):
    """Trains trials that start at the same step, and that all or none must round as the run did."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        super().__init__()
        self.trials, self.threads = trials, trials[0].threads

    def train(self, cells: Sequence[Cell]) -> None:
        super().train([trial.cell for trial in self.trials if copy_history(trial)])

    def stacks(self, cells: Sequence[Cell]) -> list[list[Cell]]:
        if self.threads and cells:
            return [list(cells)]
        return [[*map(_padded, stack)] for stack in super().stacks(cells)]

    def workers(self, stacks: Sequence[Sequence[Cell]]) -> list[Worker]:
        usual = super().workers(stacks)
        return [Worker(self.threads, usual[0].gpu)] if self.threads else usual


def train_trials(trials: Sequence[Trial]) -> None:
    # Most trials fail as the run did, which is no news.
    chatter = run_log.log
    level = chatter.level
    chatter.setLevel(logging.ERROR)
    try:
        for _, alike in groupby(trials, lambda trial: (trial.from_step, trial.threads)):
            together = list(alike)
            TrialRunner(together).run_cells([trial.cell for trial in together])
    finally:
        chatter.setLevel(level)


def _padded(cell: Cell) -> Cell:
    """Fills a narrow last stack to the full width, so that it need not be compiled again."""
    run = cell.config.run
    return replace(cell, stack_width=run.stack_size) if run.compile and run.stack_size else cell


def summarise(case: Case, kind: str, plan: Sequence[Trial]) -> Record:
    """Returns the contents of cure.json, from the trials that have finished."""
    done = {
        role: [trial for trial in plan if trial.role == role and trial.is_finished]
        for role in (REMEDY, REFERENCE, REPEAT)
    }
    best = best_of([*case.peers, *(trial.cell.folder for trial in done[REFERENCE])])
    scale = make_scale(case, best)
    if not scale.shows_failure:  # as when every LR has the same fault
        best = best_of([*case.peers, *(t.cell.folder for t in plan if t.is_finished)])
        scale = make_scale(case, best)
    rows = sorted((_row(trial, scale) for trial in done[REMEDY]), key=_rank)
    repeat = next((_row(t, scale) | {"exact": _is_exact(t, case)} for t in done[REPEAT]), None)
    left = [trial for trial in plan if not trial.is_finished]
    if not scale.shows_failure:
        conclusion, text = _without_gap(case, is_whole=not left)
    elif repeat and removes(repeat):
        conclusion = "not_repeated"
        text = "The run did not fail again with no change, so any remedy may have worked by chance."
    elif kind == "rescue":
        conclusion, text = conclude_rescue(rows, is_whole=not left)
    else:
        untried = [trial.remedy.cause for trial in left if trial.remedy.cause]
        blamed = [item.cause for item in case.run.evidence if not item.doubt]
        conclusion, text = conclude(case.run.cause, rows, untried, blamed)
    return {
        **_about(case, kind, conclusion, text),
        "trials": rows,
        "untried": len(left),
        "measure": scale.measure,
        "harm": scale.start,
        "best": best and {
            "name": best.path.name,
            "label": case.name_of(best),
            "lr": stored_settings(best)["optim.lr"],
            "final_loss": final_loss(best),
        },
        "repeat": repeat,
    }  # fmt: skip


def _without_gap(case: Case, is_whole: bool) -> tuple[str, str]:
    no_better = f"no run or trial ends {case.margin:g} nats better"
    if not is_whole:
        return "incomplete", f"No conclusion yet: so far, {no_better}."
    if case.run.has_verdict(DIVERGED):
        return "no_single_cure", f"The experiment finds no cure: {no_better}."
    return "no_failure", (
        f"There is nothing to cure: the loss never jumped, and {no_better}. A smaller --margin "
        "counts smaller losses as harm."
    )


def nothing_to_cure(case: Case, kind: str) -> Record:
    text = (
        f"There is nothing to cure: the run is stable, shows no sign, and no lower LR ends "
        f"{case.margin:g} nats better. A smaller --margin counts smaller losses as harm."
    )
    return _about(case, kind, "no_failure", text)


def _about(case: Case, kind: str, conclusion: str, text: str) -> Record:
    return {
        "final_loss": case.run.final_loss,
        "trials": [],
        "kind": kind,
        "name": case.run.name,
        "verdict": case.run.verdict and case.run.verdict.name,
        "cause": case.run.cause,
        "conclusion": conclusion,
        "text": text,
    }


def _row(trial: Trial, scale: Scale) -> Record:
    folder = trial.cell.folder
    harm = scale.harm(folder)
    return {
        "overrides": list(trial.remedy.overrides),
        "final_loss": final_loss(folder),
        "harm": harm,
        "share": scale.share(harm),
        "purpose": trial.remedy.purpose,
        "cause": trial.remedy.cause,
        "from_step": trial.from_step,
        "folder": os.path.relpath(folder.path, scale.case.folder.path),
    }


def _rank(row: Record) -> tuple[float, float]:
    return row["harm"], math.inf if math.isnan(row["final_loss"]) else row["final_loss"]


def _is_exact(repeat: Trial, case: Case) -> bool:
    """Tells whether the repeat had the run's very losses.

    They are compared as text, where NaN equals NaN.
    """
    folder = repeat.cell.folder
    again = [*losses(folder.read(METRICS)), final_loss(folder)]
    return repr(again) == repr([*losses(case.logs.metrics), final_loss(case.folder)])
