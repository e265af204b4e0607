"""Runs the mirror in a process of its own, so that wandb can neither block nor crash training."""

import dataclasses
import json
import logging
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from repro.config.schema import WandbConfig
from repro.store.run_folder import RunFolder

log = logging.getLogger(__name__)

SECONDS_AFTER_INTERRUPT = 3.0
# -P: a wandb/ folder in the working directory must not shadow the package.
MIRROR_COMMAND = [sys.executable, "-P", "-m", "repro.tracking.mirror"]

Tracked = tuple[RunFolder, WandbConfig]


class _Mirror:
    def __init__(
        self,
        out_dir: Path,
        runs: Sequence[Tracked],
        report: WandbConfig | None,
        force: bool = False,
    ) -> None:
        self.out_dir = out_dir
        order = {
            "out_dir": str(out_dir),
            "runs": [(str(folder.path), dataclasses.asdict(config)) for folder, config in runs],
            "report": report and dataclasses.asdict(report),
            "force": force,
        }
        self.process = None
        # Any failure here shows in `close`.
        with suppress(OSError), (out_dir / "wandb.log").open("ab") as output:
            self.process = subprocess.Popen(
                MIRROR_COMMAND, stdin=subprocess.PIPE, stdout=output, stderr=output,
                start_new_session=True,
            )  # fmt: skip
            assert self.process.stdin is not None
            self.process.stdin.write(json.dumps(order).encode() + b"\n")
            self.process.stdin.flush()

    def close(self, timeout: float | None) -> bool:
        """Closes the mirror's input, which tells it to finish.

        Returns whether everything arrived.
        """
        if self.process is not None:
            try:
                with suppress(subprocess.TimeoutExpired):
                    self.process.communicate(timeout=timeout)
            finally:
                self.process.kill()
            if self.process.wait() == 0:
                return True
        log.warning(
            "wandb did not get everything (see %s). The results are safe, and `repro sync %s` "
            "sends the rest.", self.out_dir / "wandb.log", self.out_dir,
        )  # fmt: skip
        return False


@contextmanager
def mirrored(runs: Sequence[Tracked]) -> Iterator[None]:
    """Follows the folders while the block runs."""
    enabled = [(folder, config) for folder, config in runs if config.mode != "disabled"]
    if not enabled:
        yield
        return
    folder, config = enabled[0]
    mirror, timeout = _Mirror(folder.path.parents[1], enabled, None), SECONDS_AFTER_INTERRUPT
    try:
        yield
        timeout = config.timeout_seconds
    finally:
        mirror.close(timeout)


def send(
    out_dir: Path,
    runs: Sequence[RunFolder],
    config: WandbConfig,
    timeout: float | None,
    force: bool = False,
) -> bool:
    """Sends runs that have ended, and then the folder's report. Returns whether all arrived.

    A run with a receipt is skipped, unless its verdict has changed or `force` is set.
    """
    return _Mirror(out_dir, [(run, config) for run in runs], config, force).close(timeout)
