"""Imports the user's code that settings name, and tells when it was edited."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from repro.config.file_audit import noted_files, noting_files
from repro.errors import UserError

IMPORT_ERRORS = (ImportError, AttributeError, ValueError, SyntaxError)


def load(target: str, setting: str, base: type | None = None) -> Any:
    """Imports `module.name`, which must be a subclass of `base` if that is given."""
    module, _, name = target.rpartition(".")
    try:
        with noting_files(target):
            found = getattr(importlib.import_module(module), name)
    except IMPORT_ERRORS as error:
        raise UserError(
            f"{setting}: cannot import {target} ({error}). Put the module in the --config-dir "
            "folder or on PYTHONPATH."
        ) from error
    if base and not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{setting}: {target} must be a subclass of repro.{base.__name__}.")
    return found


def source_files(target: str, with_imports: bool = True) -> list[Path]:
    """Lists the module of `module.name`, and the modules that it imports from its own folder."""
    module = target.rpartition(".")[0]
    if not module or module.startswith("repro."):
        return []
    spec = None
    # This imports the module's packages. `load` reports one that cannot be imported.
    with suppress(*IMPORT_ERRORS), noting_files(target):
        spec = importlib.util.find_spec(module)
    if spec is None or not spec.has_location or spec.origin is None:
        return []
    origin = Path(spec.origin)
    return _with_neighbours(module, origin, origin.read_bytes()) if with_imports else [origin]


def source_digest(target: str, with_imports: bool = True) -> str | None:
    contents = [path.read_bytes() for path in source_files(target, with_imports)]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:12] if contents else None


@cache
def _with_neighbours(module: str, origin: Path, content: bytes) -> list[Path]:
    """Lists the module's file and its local imports. `content` only keys the cache."""
    root = origin.parents[module.count(".") + (origin.stem == "__init__")]
    if root.name in ("site-packages", "dist-packages"):
        return [origin]
    finder = ModuleFinder([str(root)], excludes=["repro"])
    try:
        finder.import_hook(module)
    except IMPORT_ERRORS:  # as at any folder without an __init__.py. `used_files` has the rest.
        return [origin]
    files = (getattr(found, "__file__", None) for _, found in sorted(finder.modules.items()))
    return [Path(name) for name in files if name]


def used_files(targets: Sequence[str]) -> dict[str, Path]:
    """Returns the user's files that this code has imported or read so far.

    They are named by their paths from its module, which stay the same when a project moves.
    """
    files: dict[str, Path] = {}
    for target in targets:
        for origin in source_files(target, with_imports=False):
            files |= {os.path.relpath(path, origin.parent): path for path in source_files(target)}
            for path in noted_files(target):
                name = os.path.relpath(path, origin.parent)
                # What is hidden holds a program's own settings, caches and secrets.
                if not any(part.startswith(".") and part != ".." for part in Path(name).parts):
                    files[name] = path
    return {name: path for name, path in sorted(files.items()) if path.is_file()}


_first_seen: WeakKeyDictionary[ModuleType, dict[Path, str]] = WeakKeyDictionary()


def check_as_imported(targets: Sequence[str]) -> None:
    """Refuses code that was edited after this process had read it, as happens in a notebook."""
    for target in targets:
        if (name := target.rpartition(".")[0]) == "__main__":
            raise UserError(f"{target} must be in a module of its own, which workers can import.")
        for path in used_files([target]).values() if name in sys.modules else ():
            known = _first_seen.setdefault(sys.modules[name], {})
            if known.setdefault(path, file_digest(path)) != file_digest(path):
                raise UserError(f"{path} has changed since Python read it. Start Python again.")


def file_digests(targets: Sequence[str]) -> dict[str, str]:
    return {name: file_digest(path) for name, path in used_files(targets).items()}


def file_digest(path: Path) -> str:
    status = path.stat()
    return _file_digest(path, status.st_size, status.st_ctime_ns)


@cache
def _file_digest(path: Path, size: int, changed_at: int) -> str:
    """Hashes a file, which may be large. `size` and `changed_at` only key the cache."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:12]
