"""Notes which files the user's code imports and reads, through Python's audit events."""

import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from traceback import walk_stack
from typing import Any

LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]),
    "/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share",
)  # fmt: skip
# What these open is a library's own business: its imports, tracebacks, and login.
BOOKKEEPERS = (
    "importlib._bootstrap",
    "importlib.metadata",
    "_frozen_importlib",
    "linecache",
    "huggingface_hub",
)

_running: ContextVar[tuple[str, ...]] = ContextVar("running", default=())
_read: dict[str, set[Path]] = defaultdict(set)
_written: set[Path] = set()


@contextmanager
def noting_files(*targets: str) -> Iterator[None]:
    """Notes the files that the block uses, under each of these `module.name`s."""
    if targets:
        _install_hook()
    token = _running.set(targets)
    try:
        yield
    finally:
        _running.reset(token)


def noted_files(target: str) -> set[Path]:
    """Leaves out what the code also writes, such as a log, which is no input."""
    return _read[target] - _written


@cache
def _install_hook() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "exec") or not (targets := _running.get()):
        return
    name = getattr(arguments[0], "co_filename", arguments[0])
    if not isinstance(name, str | bytes | os.PathLike) or not _is_users(os.fsdecode(name)):
        return
    path = Path(os.path.abspath(os.fsdecode(name)))
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT):
        _written.add(path)
    elif event == "exec" or not _is_bookkeeping():
        for target in targets:
            _read[target].add(path)


def _is_users(name: str) -> bool:
    path = Path(name)
    is_installed = {"site-packages", "dist-packages"} & {*path.parts}
    return not (
        name.startswith("<") or is_installed or any(map(path.is_relative_to, LIBRARY_FOLDERS))
    )


def _is_bookkeeping() -> bool:
    """Tells whether one of the BOOKKEEPERS stands between the user's code and this event."""
    for frame, _ in walk_stack(sys._getframe()):
        if _is_users(frame.f_code.co_filename):
            break
        if str(frame.f_globals.get("__name__")).startswith(BOOKKEEPERS):
            return True
    return False
