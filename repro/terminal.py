"""Shows log messages above the progress bar, and each warning once."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from repro.text import as_notes


class _AboveProgressBar(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.warned: set[str] = set()
        self.held: list[str] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        message = record.getMessage()
        if record.levelno == logging.WARNING:
            if message in self.warned:
                return
            self.warned.add(message)
            # Other warnings, such as that of a download's retry, explain a wait.
            if self.held is not None and record.name.startswith("repro.sweep."):
                self.held.append(message)
                return
            message = f"warning: {message}"
        tqdm.write(message, file=sys.stderr)


_HANDLER = _AboveProgressBar()


def show_logs() -> None:
    logger = logging.getLogger("repro")
    if not logger.handlers:
        logger.addHandler(_HANDLER)
        logger.setLevel(logging.INFO)


def begin_command() -> None:
    show_logs()
    _HANDLER.warned.clear()


@contextmanager
def notes_last() -> Iterator[None]:
    """Holds warnings about a sweep's settings back until the block has printed its results."""
    held: list[str] = []
    _HANDLER.held = held
    try:
        yield
    finally:
        _HANDLER.held = None
        if held:
            print(f"\n{as_notes(held)}", file=sys.stderr)
