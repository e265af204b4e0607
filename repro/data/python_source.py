"""The corpora that need no download: the standard library, and the installed packages."""

import os
import site
import sysconfig
import tokenize
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from repro.config.schema import DataConfig
from repro.errors import UserError

NOT_STDLIB = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
# Larger modules are generated tables.
MAX_MODULE_BYTES = 2**19


def python_files(data: DataConfig) -> list[Path]:
    if data.source == "stdlib":
        files = sorted(_modules(sysconfig.get_path("stdlib")))
    else:
        files = list(_package_files(data))
    if not files:
        raise UserError("This Python ships no source files. Use data=files data.path=...")
    return files


def read_python(files: list[Path]) -> Iterator[str]:
    for path in files:
        # Some packages ship samples of broken encodings.
        with suppress(SyntaxError, UnicodeError), tokenize.open(path) as source:
            yield source.read()


def _package_files(data: DataConfig) -> Iterator[Path]:
    """In the order of their names' hashes, so that any `max_tokens` samples every package."""
    found = {
        path.relative_to(root).as_posix(): path
        for root in [*site.getsitepackages(), site.getusersitepackages()]
        for path in _modules(root)
    }
    # Files past the last token would only slow the cache's key.
    room = (data.max_tokens or float("inf")) * (2 if data.tokenizer == "bytes" else 8)
    for name in sorted(found, key=lambda name: (zlib.crc32(os.fsencode(name)), name)):
        # An upgrade of repro must not change the corpus under a sweep.
        is_ours = name.startswith(("repro/", "hydra_plugins/repro_", "__editable__"))
        if not is_ours and found[name].is_file():
            size = found[name].stat().st_size
            if size <= MAX_MODULE_BYTES:
                yield found[name]
                room -= size
        if room <= 0:
            return


def _modules(root: str) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        # The build's own records hold local paths, which would differ between installations.
        subfolders[:] = [d for d in subfolders if d not in NOT_STDLIB and "-" not in d]
        yield from (Path(folder, n) for n in names if n.endswith(".py") and "_sysconfig" not in n)
