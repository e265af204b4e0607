"""The body of our Hydra sweeper: launches a search's rounds until every setting has its answer.

A search stores no state. Repeated, it asks for the same runs, and their folders answer at once.
"""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from repro.analysis.comparable import make_comparable
from repro.analysis.runs import Run, read_run
from repro.config.command import program_name
from repro.config.compose import clear_errors, job_configs
from repro.config.grid import grid_jobs
from repro.curves.keys import curve_key
from repro.curves.study import describe, joined_name
from repro.curves.ties import apply_ties
from repro.errors import UserError
from repro.files.writing import write_json
from repro.iterables import group
from repro.search.next_runs import FIRST_LRS
from repro.search.setting import Answer, Goal, Setting
from repro.store.run_folder import find_runs
from repro.store.sweep_record import read_headers
from repro.sweep.cells import Cell
from repro.sweep.conclusion import raise_failures
from repro.sweep.costs import step_flops
from repro.sweep.launcher import command_of
from repro.sweep.planned import PlannedRun
from repro.sweep.runner import Runner
from repro.text import counted, size_label

log = logging.getLogger(__name__)

ANSWERS, ANSWERS_FORMAT = "search.json", 1
# Finer than this, three digits cannot tell the LRs apart. Coarser, the first LRs already meet it.
MIN_TOLERANCE, MAX_TOLERANCE = 1.03, 10

Overrides = list[str]


@dataclass
class Search:
    """One command's search, over every setting of its sweep."""

    loader: ConfigLoader
    master: DictConfig
    runner: Runner

    def run(self) -> list[Answer]:
        settings, goal = self._settings(), goal_of(self.master.hydra.sweeper)
        budget = self.master.hydra.sweeper.runs or sum(each.most_runs for each in settings)
        self._announce(settings, budget)
        make_comparable([run for each in settings for run in each.runs])
        spent = 0
        # A budget that cuts a round short takes from every setting alike.
        while wanted := _in_turn(goal.wanted(settings)):
            if not (wanted := wanted[: budget - spent]):
                break
            jobs = [_job(*run) for run in wanted]
            more = counted(len(jobs), "more run")
            log.info("Search: %s, after %d of at most %d.", more, spent, budget)
            configs = job_configs(self.loader, self.master, jobs, spent)
            cells = self.runner.run(configs, command_of(self.master))
            raise_failures(cells)
            for (setting, _, _), cell in zip(wanted, cells, strict=True):
                setting.runs.append(replace(read_run(cell.folder, "", []), kept_logs=None))
            make_comparable([run for each in settings for run in each.runs])
            spent += len(jobs)
        found, path = goal.answers(settings), Path(self.master.hydra.sweep.dir) / ANSWERS
        write_json(path, {"format": ANSWERS_FORMAT, "answers": [*map(asdict, found)]})
        return found

    def _settings(self) -> list[Setting]:
        """Splits the sweep into settings and their seeds. Its LRs are ignored."""
        parse = OverridesParser.create().parse_override
        with clear_errors():
            jobs = grid_jobs(self.loader, self.master, without="optim.lr")
        configs = job_configs(self.loader, self.master, jobs)
        parsed = [[o for o in map(parse, job) if o.key_or_group != "seed"] for job in jobs]
        values = [{o.key_or_group: o.value() for o in job} for job in parsed]
        swept = [key for key in values[0] if any(v[key] != values[0][key] for v in values)]
        settings = []
        for same in group(range(len(jobs)), lambda at: repr(values[at])):
            first, argv = same[0], configs[same[0]].command.argv
            norm = program_name(argv) if argv else configs[first].norm["name"]
            labels = {key: values[first][key] for key in swept if key != "norm"}
            name = joined_name(norm, (describe(key, value) for key, value in labels.items()))
            overrides = [str(override.input_line) for override in parsed[first]]
            seeds = list(dict.fromkeys(configs[at].seed for at in same))
            labels = {"norm": norm, **labels}
            settings.append(Setting(name, labels, overrides, seeds))
        return settings

    def _announce(self, settings: list[Setting], budget: int) -> None:
        """Checks every setting, takes in the runs that its folder holds, and states the cost."""
        jobs = [_job(each, each.seeds[0], FIRST_LRS[0]) for each in settings]
        cells = self.runner.plan(job_configs(self.loader, self.master, jobs))
        _reuse(settings, cells)
        reused = sum(each.reused for each in settings)
        log.info(
            "Searching %s, at about 14 runs each and 6 for each further seed. It stops at %s%s.%s",
            counted(len(settings), "setting"), counted(budget, "run"), _cost(cells, budget),
            f" It reuses {counted(reused, 'run')} of a sweep." if reused else "",
        )  # fmt: skip


def _cost(cells: Sequence[PlannedRun], budget: int) -> str:
    """Says what the runs cost at most. That of a user's command is not known."""
    if not (ours := [cell for cell in cells if isinstance(cell, Cell)]):
        return ""
    tokens = max(cell.config.train.tokens for cell in ours)
    flops = max(c.config.train.steps * step_flops(c.config, c.corpus.vocab_size) for c in ours)
    return f": at most {size_label(budget * tokens)} tokens and {budget * flops:.2g} FLOP"


def goal_of(sweeper: DictConfig) -> Goal:
    """Checks the sweeper's options."""

    def is_number(value: object, least: float, most: float = 1e9) -> bool:
        return isinstance(value, int | float) and least <= value <= most

    if not is_number(sweeper.tolerance, MIN_TOLERANCE, MAX_TOLERANCE):
        raise UserError(
            f"The tolerance is a factor from {MIN_TOLERANCE} to {MAX_TOLERANCE}, such as 1.2."
        )
    for name in ("margin", "noise"):
        if sweeper[name] is not None and not is_number(sweeper[name], 1e-9):
            raise UserError(f"The {name} is a number of nats above 0.")
    if sweeper.runs is not None and not (type(sweeper.runs) is int and sweeper.runs > 0):
        raise UserError("The budget in runs is a whole number above 0.")
    return Goal(sweeper.tolerance, sweeper.margin, sweeper.noise)


def _job(setting: Setting, seed: int, lr: float) -> Overrides:
    return [*setting.overrides, f"seed={seed}", f"optim.lr={lr!r}", "run.in_search=true"]


def _in_turn(lists: list[list[tuple[Setting, int, float]]]) -> list[tuple[Setting, int, float]]:
    return [item for items in zip_longest(*lists) for item in items if item]


def _reuse(settings: list[Setting], cells: list[PlannedRun]) -> None:
    """Gives each setting the finished runs that a sweep trained on its curve.

    A search's own runs count only when it asks for them again. Otherwise a kill in the middle of a
    round would change what the next round asks for. Those of an earlier release always count.
    """
    for same in group(zip(settings, cells, strict=True), lambda pair: pair[1].out_dir):
        out_dir = same[0][1].out_dir
        folders = find_runs(out_dir) if out_dir.is_dir() else []
        stored = [
            Run.from_header(folder, header)
            for folder, header in read_headers(folders).items()
            if header and (not header.in_search or folder.is_before_0_4())
        ]
        ours = [Run.from_header(cell.folder, cell.header(), "search") for _, cell in same]
        # With a folder, a planned run would be taken for a copy of the stored one at its LR.
        placed = apply_ties([*(replace(run, folder=None) for run in ours), *stored], [])
        for (setting, _), own in zip(same, placed, strict=False):
            for run in placed[len(ours) :]:
                if curve_key(run) == curve_key(own) and run.seed in setting.seeds and run.folder:
                    read = read_run(run.folder, "", [])
                    is_new = all((r.seed, r.lr) != (run.seed, run.lr) for r in setting.runs)
                    if read.final_loss is not None and is_new:
                        setting.runs.append(replace(read, kept_logs=None))
                        setting.reused += 1
