"""Keeps a sweep's folder told that this process is at work, for `repro status`."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from repro.store.activity import (
    BEAT_SECONDS,
    Activity,
    mark_stopped,
    remove_activity,
    take_over,
    write_activity,
)
from repro.sweep.planned import PlannedRun


@contextmanager
def heartbeat(
    out_dirs: Collection[Path], activity: Activity, update: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Calls `update` and stores the activity every few seconds, until the block ends.

    A thread does so, since compiling can keep the block busy for minutes.
    """
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS):
            update()
            for out_dir in out_dirs:
                write_activity(out_dir, activity)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    # After an interruption, a log that was just written must not pass for that of a live run.
    leave = mark_stopped if activity.role == "trainer" else remove_activity
    try:
        for out_dir in out_dirs:
            take_over(out_dir, activity)
        yield
        leave = remove_activity
    finally:
        ended.set()
        thread.join()
        for out_dir in out_dirs:
            leave(out_dir, activity)


def in_charge_of(cells: Sequence[PlannedRun]) -> AbstractContextManager[None]:
    """Says that these runs will be trained, though by other processes or in later jobs."""
    runs = [cell.folder.path.name for cell in cells]
    return heartbeat({cell.out_dir for cell in cells}, Activity("command", runs))


def searching(out_dir: Path) -> AbstractContextManager[None]:
    """Says that a sweeper is choosing runs as it goes."""
    return heartbeat([out_dir], Activity("command", [], adds_runs=True))
