"""Writes a run's folder for a loop that must go on, whatever happens to the disk."""

import math
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary, finalize

from filelock import BaseFileLock, FileLock, Timeout

from repro.errors import UserError
from repro.store.activity import Activity, mark_stopped, remove_activity, take_over
from repro.store.records import Header, Logs, Record, Result
from repro.store.run_folder import LOGS, METRICS, PROBES, RunFolder

# Bounds what each try costs while the disk stays full.
RECORDS_PER_WRITE = 50

# Not on the writers, which must stay picklable. A writer that is collected frees its lock.
_LOCKS: WeakKeyDictionary["RunWriter", BaseFileLock] = WeakKeyDictionary()
# What `repro status` reads, and what tells it of a writer that was dropped without being closed.
_ACTIVITIES: WeakKeyDictionary["RunWriter", tuple[Activity, finalize]] = WeakKeyDictionary()


class RunWriter:
    """The one writer of a folder. What `save` cannot write waits in memory for the next call.

    An earlier attempt's files stay as they are until `begin` says where this one takes over.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._place = folder, folder.path.resolve()
        self.has_begun = self.is_replaced = self._has_steps = False
        self.superseded: Path | None = None
        """Where the log's lines that this attempt replaced have gone."""
        self._from_step: float | None = None
        self._header: Header | None = None
        self._result: Result | None = None
        self._waiting: dict[str, list[Record]] = {log: [] for log in LOGS}
        self._sizes = dict.fromkeys(LOGS, 0)

    @property
    def is_saved(self) -> bool:
        return not (self._header or self._result or any(self._waiting.values()))

    def lock(self) -> None:
        """Takes the folder, unless this writer has it. Raises UserError if another is using it."""
        if self in _LOCKS:
            return
        if self.is_replaced:
            raise UserError(
                f"A newer Recorder has taken over {self.folder.path}. If they are two runs, tell "
                "them apart with `seed` or `settings`."
            )
        # A loop rolls back by opening its run again, while the first writer is still around.
        for other in [w for w in _LOCKS if w._place == self._place and w._has_steps]:
            with suppress(OSError):
                other.save()
            other.is_replaced = True
            other.unlock()
        lock = FileLock(self.folder.lock_path, thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"Another Recorder is writing {self.folder.path}. Record on one rank only, tell "
                "two runs apart with `seed` or `settings`, or close() the other one."
            ) from None
        _LOCKS[self] = lock
        out_dir, activity = self._place.parent.parent, Activity("recorder", [self._place.name])
        take_over(out_dir, activity)
        _ACTIVITIES[self] = activity, finalize(self, mark_stopped, out_dir, activity)

    def unlock(self) -> None:
        if lock := _LOCKS.pop(self, None):
            activity, if_abandoned = _ACTIVITIES.pop(self)
            if_abandoned.detach()
            remove_activity(self._place.parent.parent, activity)
            lock.release()

    def begin(self, from_step: float) -> None:
        """Has the earlier result, and the records from that step on, set aside."""
        self.has_begun, self._from_step = True, from_step

    def set_header(self, header: Header) -> None:
        self._header = header

    def set_result(self, result: Result) -> None:
        self._result = result

    def add(self, log: str, records: list[Record]) -> None:
        self._waiting[log] += records
        self._has_steps |= log == METRICS and bool(records)

    def logs(self, header: Header) -> Logs:
        """Returns the logs as they will be once all is saved."""
        return Logs(header, self._read(METRICS), self._read(PROBES))

    def _read(self, log: str) -> list[Record]:
        waiting = self._waiting[log]
        end = waiting[0]["step"] if waiting else math.inf
        end = end if self._from_step is None else min(end, self._from_step)
        return [record for record in self.folder.read(log) if record["step"] < end] + waiting

    def save(self) -> None:
        """Writes what is waiting. After an OSError, the next call goes on from the same place."""
        if not self.has_begun:
            return
        if self._from_step is not None:
            self.superseded = self.folder.set_aside(self._from_step)
            self._sizes, self._from_step = self.folder.sync_logs(), None
        if self._header is not None:
            self.folder.write_config(self._header.settings)
            self.folder.write_header(self._header)
            self._header = None
        for log, waiting in self._waiting.items():
            while records := waiting[:RECORDS_PER_WRITE]:
                size = self.folder.append(log, records, after=self._sizes[log])
                waiting[:RECORDS_PER_WRITE], self._sizes[log] = [], size
        if self._result is not None:
            if self.folder.result().is_finished:
                self.folder.set_aside()
            self.folder.sync_logs()
            self.folder.write_result(self._result)
            self._result = None
