"""The Runner that runs the user's own command on this machine, once for each run."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from statistics import median

from filelock import FileLock, Timeout

from repro.config.identity import COMMAND
from repro.config.schema import Config, RunConfig
from repro.errors import Interrupted, UserError
from repro.store.command_files import OUTPUT, withdraw
from repro.store.run_folder import METRICS
from repro.sweep.checks import check_gpus
from repro.sweep.command_cells import CommandCell, make_command_cells
from repro.sweep.command_trial import CommandTrial
from repro.sweep.machine import Machine
from repro.sweep.pace import span
from repro.sweep.progress import Progress
from repro.sweep.runner import Runner, announce, unfinished
from repro.sweep.signals import StopSignal, stop_signals
from repro.text import counted, paragraphs, short_path
from repro.tracking.launch import mirrored

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02
# How long the first trial may go without a loss before the user hears of it.
QUIET_SECONDS = 120.0


class CommandRunner(Runner[CommandCell]):
    tests_first = True
    """Whether the sweep stops if no loss can be read from its first trial."""

    def plan(self, configs: Sequence[Config]) -> list[CommandCell]:
        self.slots(configs[0].run)
        return make_command_cells(configs, self.machine)

    def slots(self, run: RunConfig) -> list[str | None]:
        return gpu_slots(run, self.machine)

    def train(self, cells: Sequence[CommandCell]) -> None:
        cells = list({cell.folder: cell for cell in cells}.values())
        announce(cells)
        trials = _Trials(cells, self.slots(cells[0].config.run), self.tests_first)
        with (
            stop_signals() as stop,
            mirrored([(cell.folder, cell.config.wandb) for cell in cells], self.is_whole_command),
            trials.shown(),
        ):
            trials.run(stop)
        if trials.refusal:
            # A mended command has other runs, and these would be missing for ever.
            withdraw([cell.folder for cell in unfinished(trials.abandoned)])
            raise trials.refusal


class OneTrialRunner(CommandRunner):
    """Runs the one trial of a job, on whatever its launcher has given the job."""

    tests_first = False

    def slots(self, run: RunConfig) -> list[str | None]:
        return ["" if run.device == "cpu" else None]


def gpu_slots(run: RunConfig, machine: Machine) -> list[str | None]:
    """Returns CUDA_VISIBLE_DEVICES for each trial that may run at once. None leaves it as it is."""
    if run.device == "cuda":
        check_gpus(machine)
    if run.device == "cpu" or not machine.gpus:
        return ["" if run.device == "cpu" else None] * (run.workers or 1)
    if run.gpus > machine.gpus:
        raise UserError(f"run.gpus={run.gpus}, but there are only {counted(machine.gpus, 'GPU')}.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    indices = list(machine.gpu_free) or range(machine.gpus)
    gpus = [visible.split(",")[at].strip() if visible else str(at) for at in indices]
    teams = [",".join(gpus[at : at + run.gpus]) for at in range(len(gpus) - run.gpus + 1)]
    teams = teams[:: run.gpus]
    return [teams[at % len(teams)] for at in range(run.workers or len(teams))]


class _Trials(Progress):
    """Keeps each slot busy with a trial, until none is left."""

    def __init__(
        self, cells: Sequence[CommandCell], slots: Sequence[str | None], tests_first: bool
    ) -> None:
        self._queue, self._slots = unfinished(cells), slots
        self._running: dict[int, CommandTrial] = {}
        self._seconds: dict[str, list[float]] = {}
        # Until some run of this command has printed a loss, the first trial is its test.
        is_untried = tests_first and self._queue and not _has_worked(self._queue[0])
        self._first = self._queue[0] if is_untried else None
        self.refusal: UserError | None = None
        self.abandoned: list[CommandCell] = []
        super().__init__(cells, [cell.folder.path.name for cell in self._queue], len(self._queue))

    def run(self, stop: StopSignal) -> None:
        with ExitStack() as open_trials:
            try:
                while not stop.requested() and (self._queue or self._running):
                    for slot in range(len(self._slots)):
                        if slot in self._running:
                            self._attend(slot, stop)
                        elif self._queue and (trial := self._start(self._slots[slot])):
                            open_trials.callback(trial.close)
                            self._running[slot] = trial
                    time.sleep(POLL_SECONDS)
            finally:
                self._stop_running()
        if stop.number is not None:
            raise Interrupted(stop.number)

    def _start(self, gpus: str | None) -> CommandTrial | None:
        """Starts the next run, unless another sweep is training it or has finished it."""
        if self._is_edited(self._queue[0]):
            return None
        cell = self._queue.pop(0)
        lock = FileLock(cell.folder.lock_path)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            self._queue.append(cell)
            return None
        if cell.folder.result().is_finished:
            lock.release()
            self.advance(1)
            return None
        return CommandTrial(cell, lock, gpus)

    def _attend(self, slot: int, stop: StopSignal) -> None:
        trial = self._running[slot]
        is_test = trial.cell is self._first
        if not trial.has_ended:
            trial.follow()
            if is_test and trial.log.problem and time.monotonic() > trial.began + QUIET_SECONDS:
                log.warning("No loss has been read from the first trial yet. Its output is in %s.",
                            short_path(trial.cell.folder.path / OUTPUT))  # fmt: skip
            return
        if stop.requested():  # a cluster signals every process, so that may be what ended it
            return
        trial.finish()
        del self._running[slot]
        trial.close()
        self.advance(1)
        if (result := trial.cell.folder.result()).is_finished and not trial.is_given_up:
            self._seconds.setdefault(_kind(trial.cell), []).append(time.monotonic() - trial.began)
        # A crash after some steps is that run's own, and says nothing against the command.
        if is_test and not result.is_finished and not (trial.crash and trial.log.logs.metrics):
            self._refuse(_no_loss(trial), trial.cell, *(t.cell for t in self._running.values()))
            self._stop_running()
        else:
            self._is_edited(trial.cell)

    def _is_edited(self, cell: CommandCell) -> bool:
        """Starts no more trials if it is. Those under way have read their files already."""
        if path := cell.edited_file():
            self._refuse(
                f"{path} changed during the sweep. If the command writes it, put it under {{out}}. "
                "If you edited it, restore it to resume, or start again to get new runs."
            )
        return bool(path)

    def _refuse(self, reason: str, *begun: CommandCell) -> None:
        self.refusal = UserError(reason)
        self.abandoned += [*begun, *(c for c in self._queue if not c.folder.log_state(METRICS))]
        self._queue.clear()

    def _stop_running(self) -> None:
        for trial in self._running.values():
            trial.ask_to_stop()
        while self._running:
            self._running.popitem()[1].interrupt()

    def estimate(self, now: float) -> None:
        """Expects a trial to take as long as those did that had the same arguments."""
        running, activity = list(self._running.values()), self.activity
        activity.begun = {
            trial.cell.folder.path.name: "training" if trial.log.reading else "starting"
            for trial in running
        }
        lefts = {}
        for cell, spent in (
            *((trial.cell, now - trial.began) for trial in running),
            *((cell, 0.0) for cell in list(self._queue)),
        ):
            with suppress(KeyError):
                lefts[cell.folder.path.name] = max(0.0, median(self._seconds[_kind(cell)]) - spent)
        activity.run_seconds_left = {run: lefts[run] for run in activity.begun if run in lefts}
        activity.seconds_left = span(list(lefts.values()), len(self._slots))
        activity.is_lower_bound = len(lefts) < len(running) + len(self._queue)


def _no_loss(trial: CommandTrial) -> str:
    lines = "\n".join(f"  {line}" for line in trial.log.last_lines())
    why = f"{trial.crash}." if trial.crash else trial.cell.folder.result().error
    return paragraphs(
        f"The first trial printed no loss that can be judged, so the sweep stops. {why}",
        lines and f"Its last lines were:\n{lines}",
    )


def _kind(cell: CommandCell) -> str:
    tied = cell.config.lr_ties or {}
    return repr([item for item in cell.config.args.items() if f"args.{item[0]}" not in tied])


def _has_worked(cell: CommandCell) -> bool:
    """Tells whether the sweep's folder has a finished run of this very command."""
    own = {key: value for key, value in cell.settings.items() if key.startswith(COMMAND)}
    return any(
        (header := other.header()) and own.items() <= header.settings.items()
        for other in cell.folder.siblings()
        if other.result().is_finished
    )
