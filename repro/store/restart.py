"""Takes up the logs that an earlier attempt at a run has left."""

import itertools
import json
import math
from pathlib import Path

from repro.files.writing import replacing
from repro.store.run_folder import LOGS, RunFolder
from repro.store.wandb_files import forget_wandb


def set_aside(folder: RunFolder, from_step: float = math.inf) -> Path | None:
    """Moves the records from that step on, and any after a damaged line, into a new subfolder.

    Returns that, or None if no whole line had to move.
    """
    sizes, tails = {}, {}
    for log in LOGS:
        content = (folder.path / log).read_bytes() if (folder.path / log).exists() else b""
        whole = content[: folder.read_from(log, 0)[1]].splitlines(keepends=True)
        kept = itertools.takewhile(lambda line: json.loads(line)["step"] < from_step, whole)
        sizes[log] = sum(map(len, kept))
        tails[log] = content[sizes[log] :]
    target = None
    if any(b"\n" in tail for tail in tails.values()):
        paths = (folder.path / f"superseded-{number}" for number in itertools.count(1))
        target = next(path for path in paths if not path.exists())
        target.mkdir()
        for log, tail in tails.items():
            with replacing(target / log) as stream:
                stream.write(tail)
        forget_wandb(folder.path)
    folder.rewind(sizes)
    return target
