"""Every head's signals at every step. As JSON they would be several times as large.

The file is a header and then one fixed-size record for each step. docs/formats.md has the layout.
"""

import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from repro.errors import UserError

HEAD_MAPS_FORMAT = 1
# The mark, the format, layers and heads.
HEADER, MARK = struct.Struct("<4sIII"), b"HEAD"
# Logits need fp32's range. The other two are small numbers.
SIGNALS = {"max_logit": "<f4", "entropy": "<f2", "saturated": "<f2"}


def head_maps(steps: Sequence[int], signals: Mapping[str, np.ndarray]) -> np.ndarray:
    """Packs each of SIGNALS, given as [step, layer, head], into a record for each step."""
    maps = np.empty(len(steps), _record(*signals["max_logit"].shape[1:]))
    maps["step"] = steps
    for name in SIGNALS:
        maps[name] = signals[name]
    return maps


def append_maps(path: Path, maps: np.ndarray) -> None:
    with path.open("ab") as stream:
        if not stream.tell():
            stream.write(HEADER.pack(MARK, HEAD_MAPS_FORMAT, *maps["max_logit"].shape[1:]))
        stream.write(maps.tobytes())


def read_maps(path: Path) -> np.ndarray | None:
    """Returns the records up to the first torn or damaged one, or None if there are none."""
    try:
        content = path.read_bytes()
        mark, version, layers, heads = HEADER.unpack_from(content)
    except (FileNotFoundError, struct.error):
        return None
    if mark == MARK and version > HEAD_MAPS_FORMAT:
        raise UserError(f"{path} has format {version}, from a newer repro. Upgrade to read it.")
    if mark != MARK or not 0 < layers * heads < len(content):
        return None
    record = _record(layers, heads)
    maps = np.frombuffer(
        content, record, (len(content) - HEADER.size) // record.itemsize, HEADER.size
    )
    # A crash can leave zeros at the end of a file.
    rising = np.diff(maps["step"].astype(np.int64), prepend=0) > 0
    maps = maps[np.logical_and.accumulate(rising)]
    return maps if len(maps) else None


def rewind_maps(path: Path, last_step: int) -> None:
    """Drops all that follows `last_step`. Records carry their steps, so a gap does no harm."""
    maps = read_maps(path) if last_step else None
    if maps is not None and (kept := maps[maps["step"] <= last_step].nbytes):
        os.truncate(path, HEADER.size + kept)
    else:
        path.unlink(missing_ok=True)


def _record(layers: int, heads: int) -> np.dtype:
    signals = [(name, kind, (layers, heads)) for name, kind in SIGNALS.items()]
    return np.dtype([("step", "<u4"), *signals])
