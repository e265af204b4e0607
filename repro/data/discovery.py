"""Finds the files that a path, a folder or a glob names."""

import glob
import json
import logging
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from repro.data.documents import RECORD_READERS
from repro.data.splits import NOTES, words
from repro.data.token_files import TOKEN_SUFFIXES, index_of
from repro.errors import UserError
from repro.files.reading import format_suffix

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
SWEEP_FILES = ("sweep.json", "wandb.json", "wandb.log")


def find_files(path: Path, outputs: Sequence[Path]) -> list[Path]:
    """Lists the files in reading order, without `outputs` or any other folder that repro wrote."""
    if path.is_file():
        return _without_indices([path])
    if not path.is_dir():
        if index_of(pair := Path(f"{path}.bin")):  # Megatron names a pair by its prefix
            return [pair]
        base = next(parent for parent in path.parents if parent.is_dir())
        matches = _glob(base, path.relative_to(base))
        return _without_indices(_without_outputs(matches, base, outputs))
    found = _without_indices(_without_outputs(walk(path), path, outputs))
    saved = set(filter(is_saved_data_set, {file.parent for file in found}))
    shards = {shard for folder in saved for shard in _shards(folder)}
    # The rest of such a folder is metadata, and caches of other columns.
    loose = [f for f in found if f.parent not in saved and f.name != "dataset_dict.json"]
    known = [file for file in loose if format_suffix(file) in FOLDER_SUFFIXES]
    main = [file for file in known if format_suffix(file) not in SIDECAR_SUFFIXES]
    files = _prepared_tokens(ordered([*shards, *main])) or known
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


def _without_indices(files: list[Path]) -> list[Path]:
    """Replaces each of Megatron's .idx files by the .bin that it describes."""
    pairs = {path: path.with_suffix(".bin") for path in files if path.suffix == ".idx"}
    bins = {index: path for index, path in pairs.items() if index_of(path)}
    return list(dict.fromkeys(bins.get(path, path) for path in files))


def _prepared_tokens(files: list[Path]) -> list[Path]:
    """Keeps only the tokens of a folder that nanoGPT or Megatron prepared.

    The text beside them is a readme, a vocabulary, or what they were made from.
    """
    tokens = [path for path in files if format_suffix(path) == ".bin"]
    are_notes = all(NOTES & {*words(path.name)} for path in set(files) - set(tokens))
    is_prepared = any("train" in words(path.name) or index_of(path) for path in tokens)
    # Sets in several folders may each have their own vocabulary.
    is_one_set = len({path.parent for path in tokens}) == 1
    return tokens if is_one_set and (are_notes or is_prepared) else files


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

    beside = {base / name for name in SWEEP_FILES if base / name in files and is_marked(base)}
    return [file for file in files if not (file in beside or is_output(file.parent))]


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
