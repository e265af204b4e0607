"""Checkpoints and final weights as .npz: arrays with checksums, and no pickle."""

import io
import logging
import re
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from repro.errors import UserError
from repro.files.writing import children, replacing
from repro.store.run_folder import LOGS, RunFolder

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT = 1
# The second one stands in if the first is damaged.
GENERATIONS = 2
CHECKPOINT, SNAPSHOT = "checkpoint", "snapshot"
WEIGHTS = "weights.npz"
# How the names start of a checkpoint's arrays that only further training needs.
OPTIMIZER_STATE = ("first_moment", "second_moment", "guard.", "optimizer.")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    log_sizes: dict[str, int]
    arrays: dict[str, np.ndarray]


def save_checkpoint(folder: RunFolder, step: int, arrays: dict[str, np.ndarray]) -> None:
    sizes = folder.sync_logs()
    header = np.array([CHECKPOINT_FORMAT, step, *(sizes[name] for name in LOGS)])
    path = _path(folder, step)
    with replacing(path) as stream:
        np.savez(stream, allow_pickle=False, header=header, **arrays)
    earlier = [other for other in _newest_first(folder) if other <= path]
    for old in earlier[GENERATIONS:]:
        old.unlink()


def load_checkpoint(folder: RunFolder, before_step: int) -> Checkpoint | None:
    """Loads the newest checkpoint that is whole and that the logs still reach.

    Removes any newer one.

    An OSError says nothing about the file, so it is raised.
    """
    whole_sizes = {name: folder.read_from(name, 0)[1] for name in LOGS}
    for path in _newest_first(folder):
        # In one read, because zipfile reports some failed reads as a bad file.
        arrays = _unpack(path.read_bytes())
        if arrays is None:
            log.warning("%s is damaged. Going back to an earlier state.", path)
        else:
            version, step, *sizes = arrays.pop("header").tolist()
            if version > CHECKPOINT_FORMAT:
                raise UserError(f"{path} is from a newer repro. Upgrade to resume this run.")
            log_sizes = dict(zip(LOGS, sizes, strict=True))
            if step < before_step and all(log_sizes[n] <= whole_sizes[n] for n in LOGS):
                return Checkpoint(step, log_sizes, arrays)
            if step < before_step:
                log.warning("The logs end before %s. Going back to an earlier state.", path)
        path.unlink()
    return None


def save_weights(folder: RunFolder, step: int, arrays: dict[str, np.ndarray]) -> None:
    """Saves the parameters and buffers among a checkpoint's arrays, as the run's final weights."""
    for draft in folder.path.glob(f".{WEIGHTS}.*.tmp"):  # left by a kill
        draft.unlink()
    weights = {name: x for name, x in arrays.items() if not name.startswith(OPTIMIZER_STATE)}
    with replacing(folder.path / WEIGHTS) as stream:
        np.savez(stream, allow_pickle=False, header=np.array([CHECKPOINT_FORMAT, step]), **weights)


def read_weights(folder: RunFolder) -> dict[str, np.ndarray] | None:
    """Returns a finished run's weights, or else its last checkpoint. None if it kept neither."""
    paths = folder.path / WEIGHTS, _path(folder, folder.result().steps_done)
    arrays = _read(paths[0]) or _read(paths[1])
    if arrays is None and (damaged := [path for path in paths if path.exists()]):
        raise UserError(f"{damaged[0]} is damaged. Restore it, or train the run in a new out_dir.")
    return arrays


def keep_snapshot(folder: RunFolder, step: int) -> None:
    """Copies that step's checkpoint to a name that outlasts the run."""
    with _path(folder, step).open("rb") as source, replacing(_path(folder, step, SNAPSHOT)) as copy:
        shutil.copyfileobj(source, copy)


def read_snapshot(folder: RunFolder, step: int) -> dict[str, np.ndarray] | None:
    return _read(_path(folder, step, SNAPSHOT))


def remove_snapshot(folder: RunFolder, step: int) -> None:
    _path(folder, step, SNAPSHOT).unlink()


def saved_steps(folder: RunFolder, kind: str) -> list[int]:
    """Lists the steps of the run's CHECKPOINT or SNAPSHOT files, earliest first."""
    names = (re.fullmatch(rf"{kind}-(\d{{9,}})\.npz", path.name) for path in children(folder.path))
    return [int(name[1]) for name in names if name]


def _read(path: Path) -> dict[str, np.ndarray] | None:
    arrays = _unpack(path.read_bytes()) if path.exists() else None
    if arrays is not None and arrays.pop("header")[0] > CHECKPOINT_FORMAT:
        raise UserError(f"{path} is from a newer repro. Upgrade to read it.")
    return arrays


def _path(folder: RunFolder, step: int, kind: str = CHECKPOINT) -> Path:
    return folder.path / f"{kind}-{step:09d}.npz"


def _unpack(content: bytes) -> dict[str, np.ndarray] | None:
    """Returns the arrays, or None if the file is damaged."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # We write neither. A damaged length makes a comment of the entries that follow.
            odd = any(entry.compress_type or entry.comment for entry in archive.infolist())
            if odd or archive.testzip() or "header.npy" not in archive.namelist():
                return None
    except (zipfile.BadZipFile, ValueError, EOFError, RuntimeError, OverflowError):
        return None
    with np.load(io.BytesIO(content), allow_pickle=False) as stored:
        return dict(stored)


def has_checkpoint(folder: RunFolder) -> bool:
    return bool(_newest_first(folder))


def remove_checkpoints(folder: RunFolder, keep: int = 0) -> None:
    for path in _newest_first(folder)[keep:]:
        path.unlink()


def _newest_first(folder: RunFolder) -> list[Path]:
    return [path for path in children(folder.path) if path.match("checkpoint-*.npz")][::-1]
