"""Finds the files that a path, a folder or a glob names, and tells which of them are held out."""

import glob
import json
import logging
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from repro.config.schema import DataConfig
from repro.data.documents import RECORD_READERS
from repro.data.token_files import TOKEN_SUFFIXES
from repro.errors import UserError
from repro.files.reading import COMPRESSION_SUFFIXES, format_suffix

log = logging.getLogger(__name__)

FOLDER_SUFFIXES = {*RECORD_READERS, *TOKEN_SUFFIXES, ".txt", ".text", ".md", ".rst", ".tex"}
# Beside other data, these are more likely its labels, its index or a cache of it.
SIDECAR_SUFFIXES = {".npy", ".arrow"}
HASH = "[0-9a-f]" * 12
# What marks a sweep, a run, a report and a cache. Each pattern of a mark must match.
OUTPUT_MARKS = [
    [f"runs/*-lr*-seed*-{HASH}"],
    ["run.json", "metrics.jsonl"],
    ["summary.json", "runs.csv", "index.html"],
    [f"tokens/{HASH}"],
]
SWEEP_FOLDERS = ("runs", "report", "hydra", "wandb")

SIDES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing", "heldout", "holdout"], "test"),
}
FILLERS = {"", "of", "set", "data", "split", "part", "shard", "raw"}


def find_files(path: Path, outputs: Sequence[Path]) -> list[Path]:
    """Lists the files in reading order, without `outputs` or any other folder that repro wrote."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        base = next(parent for parent in path.parents if parent.is_dir())
        return _without_outputs(_glob(base, path.relative_to(base)), base, outputs)
    found = _without_outputs(walk(path), path, outputs)
    saved = set(filter(is_saved_data_set, {file.parent for file in found}))
    shards = {shard for folder in saved for shard in _shards(folder)}
    # The rest of such a folder is metadata, and caches of other columns.
    loose = [f for f in found if f.parent not in saved and f.name != "dataset_dict.json"]
    known = [file for file in loose if format_suffix(file) in FOLDER_SUFFIXES]
    main = [file for file in known if format_suffix(file) not in SIDECAR_SUFFIXES]
    files = ordered([*shards, *main]) or known
    if (train := _named_train(known, path)) and not _named_train(files, path):
        raise UserError(
            f"{path} holds both {train.name} and {files[0].name}, and either may be the corpus. "
            f"Name one kind with a glob, such as '**/*{train.suffix}'."
        )
    if others := ordered([*set(loose) - set(files)]):
        log.warning(
            "Left out %d file(s) of other types in %s, such as %s. To read them, name them with "
            "a glob.", len(others), path, others[0].name,
        )  # fmt: skip
    return files


def _named_train(files: list[Path], base: Path) -> Path | None:
    return next((file for file in files if "train" in os.path.relpath(file, base).lower()), None)


def is_saved_data_set(folder: Path) -> bool:
    """Tells whether `datasets.Dataset.save_to_disk` wrote the folder."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _shards(folder: Path) -> list[Path]:
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / shard["filename"] for shard in state["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{folder}/state.json lists no files. Save the data set again.") from error


def _without_outputs(files: list[Path], base: Path, outputs: Sequence[Path]) -> list[Path]:
    named = {os.path.realpath(folder.expanduser()) for folder in outputs}

    def is_marked(folder: Path) -> bool:
        marks = (all(any(folder.glob(pattern)) for pattern in mark) for mark in OUTPUT_MARKS)
        return os.path.realpath(folder) in named or any(marks)

    @cache
    def is_output(folder: Path) -> bool:
        if folder == base:  # with out_dir=., only what repro put there is left out
            return False
        in_base = folder.parent == base and folder.name in (*SWEEP_FOLDERS, "tokens", "compiled")
        if is_output(folder.parent):
            return True
        if found := is_marked(folder) or (in_base and is_marked(base)):
            log.info("Left out %s, which holds repro's own output.", folder)
        return found

    return [file for file in files if not is_output(file.parent)]


def walk(root: Path) -> list[Path]:
    def is_litter(path: Path) -> bool:
        return any(
            part.startswith((".", "~$", "__MACOSX")) for part in path.relative_to(root).parts
        )

    return ordered([path for path in root.rglob("*") if path.is_file() and not is_litter(path)])


def _glob(base: Path, pattern: Path) -> list[Path]:
    """Brackets in `base`, which exists, are part of its name."""
    rest, suffix = str(pattern), pattern.suffix[1:]
    if suffix.isalnum():
        rest = rest.removesuffix(suffix) + "".join(f"[{c.lower()}{c.upper()}]" for c in suffix)
    names = glob.glob(rest, root_dir=base, recursive=True)
    return ordered([base / name for name in names if (base / name).is_file()])


def ordered(files: list[Path]) -> list[Path]:
    return sorted(files, key=lambda path: (str(path).casefold(), str(path)))


class Split(NamedTuple):
    train: list[Path]
    val: list[Path]
    test: list[Path]


def split_files(files: list[Path], data: DataConfig) -> Split:
    """Tells from their names which files train, which validate, and which are never read."""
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
    """Drops the extensions, unless one names a split, as in corpus.test."""
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return path if path.suffix[1:].lower() in SIDES else path.with_suffix("")


def _words(name: str) -> list[str]:
    words = (word.rstrip("0123456789") for word in re.split(r"[\W_]", name.lower()))
    return [word for word in words if word not in FILLERS]
