"""The `repro` command: picks the subcommand, and turns its end into an exit code."""

import errno
import importlib
import io
import os
import signal
import sys
from typing import Any, TextIO

from repro.cli.own_command import TAKE_A_COMMAND, as_overrides
from repro.errors import Interrupted, RunsFailed, UserError
from repro.terminal import begin_command
from repro.text import paragraphs

COMMANDS = {
    "train": "train one run, or with -m a sweep of learning rates (LRs) that ends with a report",
    "status": "show how far a sweep has come, from any terminal",
    "search": "find the best LR and the largest usable one by training, with no grid of LRs",
    "plan": "check a sweep and estimate its time, memory and disk, without training",
    "prepare": "tokenise a sweep's data ahead of training",
    "report": "build the report from sweep folders, or from a CSV file of your own results",
    "check": "fail a CI job if a run failed, or if a sweep is clearly worse than a baseline",
    "diagnose": "say whether a run was unstable and why, from its folder or from any loss log",
    "cure": "train an unstable run again under each remedy, to see which one works",
    "forecast": "predict the best and the largest usable LR of a larger run from smaller sweeps",
    "sync": "send a sweep's runs and report to Weights & Biases (wandb)",
    "dashboard": "create a wandb workspace with charts for these runs",
}
EXIT_RUNS_FAILED, EXIT_BAD_INPUT = 1, 2
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
PASSING_ERRORS = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT)


def usage() -> str:
    commands = "\n".join(f"  {name:<10} {purpose}" for name, purpose in COMMANDS.items())
    return paragraphs(
        "usage: repro COMMAND ...",
        "Finds the learning rates at which Transformer training blows up, why, and what helps.",
        commands,
        "Start with `repro train -m experiment=quick`. `repro COMMAND --help` says more.",
    )


def run(arguments: list[str]) -> int:
    """Runs a command, and returns its exit code."""
    if not arguments or arguments[0] in ("-h", "--help"):
        print(usage())
        return 0
    begin_command()
    try:
        if arguments[0] not in COMMANDS:
            raise UserError(f"There is no command {arguments[0]!r}.\n\n{usage()}")
        name, *rest = arguments
        rest = as_overrides(rest) if name in TAKE_A_COMMAND else rest
        importlib.import_module(f"repro.cli.{name}").main(rest)
    except (UserError, RunsFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, UserError) else EXIT_RUNS_FAILED
    except OSError as error:
        if error.errno not in (*DISK_ERRORS, *PASSING_ERRORS):
            raise
        advice = "Free space or choose another folder, then run it again."
        if error.errno in PASSING_ERRORS:
            advice = "The file system did not answer, and nothing was removed. Run it again."
        print(f"error: {error}. {advice}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except (Interrupted, KeyboardInterrupt) as stop:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        return 128 + int(getattr(stop, "signal_number", signal.SIGINT))
    return 0


class _OutlivesReader(io.FileIO):
    """A file that discards its output once `| head` has closed the pipe, so that work goes on."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            # By descriptor, so that libraries and later child processes are covered too.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            return super().write(data)


def _robust(stream: TextIO) -> TextIO:
    """Wraps a stream so that neither a closed pipe nor an ASCII terminal ends the command."""
    if stream not in (sys.__stdout__, sys.__stderr__) or not isinstance(stream, io.TextIOWrapper):
        return stream
    # A label must not crash an ASCII terminal.
    stream.reconfigure(errors="backslashreplace")
    if stream.isatty():
        return stream
    raw = _OutlivesReader(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(
        io.BufferedWriter(raw), stream.encoding, stream.errors, line_buffering=True
    )


def main() -> None:
    sys.stdout, sys.stderr = _robust(sys.stdout), _robust(sys.stderr)
    code = run(sys.argv[1:])
    if "datasets" in sys.modules:
        # An abandoned stream's threads can keep the interpreter from exiting.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)
