"""Shows how far training has come: as a bar on a terminal, and as plain lines in a file."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tqdm import tqdm

from repro.analysis.status import headline, read_status, time_left_text
from repro.store.activity import Activity
from repro.sweep.cells import Cell
from repro.sweep.costs import step_flops
from repro.sweep.heartbeat import heartbeat
from repro.sweep.pace import StackPace, time_left, training_left
from repro.sweep.planned import PlannedRun

log = logging.getLogger(__name__)

BAR = "training {percentage:3.0f}%|{bar}| {elapsed} so far{postfix}"
# Between two lines: half a minute, or in a long sweep a twentieth of the time so far.
LINE_SECONDS, LINE_SHARE = 30.0, 0.05


class Progress(ABC):
    """Follows the work on `runs`, of which there is `total`. `cells` has finished runs too."""

    def __init__(self, cells: Sequence[PlannedRun], runs: Sequence[str], total: int) -> None:
        self._cells, self._total = cells, total
        self.activity = Activity("trainer", list(runs))
        self._began = self._last_line = time.monotonic()

    @contextmanager
    def shown(self) -> Iterator[None]:
        out_dirs = {cell.out_dir for cell in self._cells if self._total}
        self._bar = tqdm(total=self._total, bar_format=BAR, disable=None if self._total else True)
        with self._bar, heartbeat(out_dirs, self.activity, self._update):
            yield

    def advance(self, amount: int) -> None:
        self._bar.update(amount)

    @abstractmethod
    def estimate(self, now: float) -> None:
        """Brings the activity up to date. Another thread calls it."""

    def _update(self) -> None:
        activity, now = self.activity, time.monotonic()
        self.estimate(now)
        if not self._bar.disable:
            left = time_left_text(activity.seconds_left, activity.is_lower_bound)
            self._bar.set_postfix_str(left)
        elif now - self._last_line >= max(LINE_SECONDS, LINE_SHARE * (now - self._began)):
            self._last_line = now
            with suppress(OSError):  # the file system may answer next time
                log.info(headline(read_status([cell.folder for cell in self._cells])))


class StackProgress(Progress):
    """Follows the stacks in `queue`."""

    def __init__(
        self, cells: Sequence[Cell], queue: Sequence[Sequence[Cell]], workers: int
    ) -> None:
        self._workers, self._stacks = workers, [_pace_of(stack) for stack in queue]
        self._stack_of = {run: stack for stack in self._stacks for run in stack.runs}
        self._lock = threading.Lock()
        # Weighted by arithmetic, so that the bar moves evenly in a sweep over sizes.
        total = sum(stack.flops * stack.steps for stack in self._stack_of.values())
        super().__init__(cells, list(self._stack_of), total)

    @property
    def stacks_begun(self) -> int:
        return sum(stack.taken_at is not None for stack in self._stacks)

    def note(self, run: str, step: int) -> None:
        """Takes the name of a run's folder, and the step that it has reached."""
        stack = self._stack_of[run]
        self.advance((step - stack.reached.get(run, 0)) * stack.flops)
        with self._lock:
            stack.note(run, step, time.monotonic())

    def estimate(self, now: float) -> None:
        activity, stacks = self.activity, self._stacks
        with self._lock:
            activity.begun = {run: phase for s in stacks for run, phase in s.phases().items()}
            activity.run_seconds_left = {
                run: seconds
                for stack in stacks
                if stack.points and not stack.is_done and (seconds := training_left(stack, stacks))
                for run in stack.phases()
            }
            activity.seconds_left, activity.is_lower_bound = time_left(stacks, self._workers, now)


def _pace_of(stack: Sequence[Cell]) -> StackPace:
    first, runs = stack[0], [cell.folder.path.name for cell in stack]
    flops = step_flops(first.config, first.corpus.vocab_size)
    program = f"{first.program_key} {first.stack_width}"
    return StackPace(runs, first.config.train.steps, flops, program, first.config.run.compile)
