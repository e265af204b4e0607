"""Finds the local modules that a script imports, without running it.

`modulefinder` would give up at the first folder that has no __init__.py.
"""

import ast
import os
from collections.abc import Iterator
from pathlib import Path


def with_imports(script: Path) -> list[Path]:
    """Lists a script, and all that it imports from its own folder or the working one."""
    found = {os.path.abspath(script): script}
    left = [script]
    while left:
        for path in _imported(left.pop(), [script.parent, Path()]):
            if found.setdefault(os.path.abspath(path), path) is path:
                left.append(path)
    return list(found.values())


def module_files(root: Path, name: str) -> Iterator[Path]:
    """Yields the files that Python reads to import a dotted name from this folder."""
    for part in filter(None, name.split(".")):
        yield from filter(os.path.isfile, (root / f"{part}.py", root / part / "__init__.py"))
        root /= part


def _imported(path: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        nodes = ast.walk(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError, OSError):  # the script will say so itself
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            names, folders = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
            folders = list(path.absolute().parents)[node.level - 1 :][:1] if node.level else roots
        else:
            continue
        # An upgrade of repro is no edit, even where it is a checkout in the working folder.
        for name in (name for name in names if name.partition(".")[0] != "repro"):
            yield from (file for folder in folders for file in module_files(folder, name))
