"""Shows log messages above the progress bar."""

import logging
import sys


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_logs() -> None:
    logger = logging.getLogger("repro")
    if not logger.handlers:
        logger.addHandler(_AboveProgressBar())
        logger.setLevel(logging.INFO)
