"""Keeps a command's JSON valid, whatever the user's code prints."""

import atexit
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from repro.files.writing import json_safe

STDOUT, STDERR = 1, 2


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps what the user's code prints out of the JSON. By descriptor too, for the workers."""
    saved = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        for stream in filter(None, (sys.stdout, sys.__stdout__)):
            stream.flush()
        os.dup2(saved, STDOUT)
        os.close(saved)


def print_json(value: object) -> None:
    print(json.dumps(json_safe(value), indent=1), flush=True)
    atexit.register(os.dup2, STDERR, STDOUT)  # for what the user's code prints at exit
