"""Tells from their names which files train, which validate, and which are never read."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from repro.config.schema import DataConfig
from repro.data.decoding import COMPRESSION_SUFFIXES, format_suffix
from repro.data.readers import RECORD_READERS
from repro.data.token_files import TOKEN_SUFFIXES
from repro.errors import UserError

SIDES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing", "heldout", "holdout"], "test"),
}
FILLERS = {"", "of", "set", "data", "split", "part", "shard", "raw"}


class Split(NamedTuple):
    train: list[Path]
    val: list[Path]
    test: list[Path]


def split_files(files: list[Path], data: DataConfig) -> Split:
    if data.source != "files" or not data.held_out or len(files) < 2:
        return Split(files, [], [])
    root = os.path.commonpath(files)
    names = [[_words(part) for part in _bare(path).relative_to(root).parts] for path in files]
    has_train = any(SIDES.get(word) == "train" for name in names for part in name for word in part)
    sides = []
    for path, name in zip(files, names, strict=True):
        if has_train or format_suffix(path) in {*RECORD_READERS, *TOKEN_SUFFIXES}:
            words = [word for part in name for word in part]
        else:  # prose, with titles such as "test-driven design" and "dev/setup"
            words = [word for part in name for word in part[-1:] if word not in ("dev", "eval")]
        sides.append(next((SIDES[word] for word in reversed(words) if word in SIDES), "train"))
    if len(set(sides)) == 1:  # they are what the user asked for
        return Split(files, [], [])
    if "train" not in sides:
        raise UserError(
            f"data.path={data.path} holds only validation and test files. Add the training "
            "files, or train on these with data.held_out=false."
        )
    pairs = list(zip(files, sides, strict=True))
    return Split(*([path for path, side in pairs if side == wanted] for wanted in Split._fields))


def _bare(path: Path) -> Path:
    """Without its extensions, unless one names a side, as in corpus.test."""
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return path if path.suffix[1:].lower() in SIDES else path.with_suffix("")


def _words(name: str) -> list[str]:
    words = (word.rstrip("0123456789") for word in re.split(r"[\W_]", name.lower()))
    return [word for word in words if word not in FILLERS]
