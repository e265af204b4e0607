"""Imports the user's code that settings name, and tells when it was edited."""

import hashlib
import importlib
import importlib.util
from functools import cache
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from repro.errors import UserError


def load(target: str, setting: str, base: type | None = None) -> Any:
    """Imports `module.name`, which must be a subclass of `base` if that is given."""
    module, _, name = target.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{setting}: cannot import {target} ({error}). Put the module in the --config-dir "
            "folder or on PYTHONPATH."
        ) from error
    if base and not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{setting}: {target} must be a subclass of repro.{base.__name__}.")
    return found


def source_digest(target: str, with_imports: bool = True) -> str | None:
    """Hashes the module of `module.name`, and the modules that it imports from its own folder."""
    module = target.rpartition(".")[0]
    if not module or module.startswith("repro."):
        return None
    spec = importlib.util.find_spec(module)
    if spec is None or not spec.has_location or spec.origin is None:
        return None
    origin = Path(spec.origin)
    files = _with_neighbours(module, origin, origin.read_bytes()) if with_imports else [origin]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()[:12]


@cache
def _with_neighbours(module: str, origin: Path, content: bytes) -> list[Path]:
    """Lists the module's file and its local imports. `content` only keys the cache."""
    root = origin.parents[module.count(".") + (origin.stem == "__init__")]
    if root.name in ("site-packages", "dist-packages"):
        return [origin]
    finder = ModuleFinder([str(root)], excludes=["repro"])
    finder.import_hook(module)
    files = (getattr(found, "__file__", None) for _, found in sorted(finder.modules.items()))
    return [Path(name) for name in files if name]
