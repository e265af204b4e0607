"""Tells which of a corpus's files train, which validate, and which are never read."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from repro.config.schema import DataConfig
from repro.data.documents import RECORD_READERS
from repro.data.token_files import TOKEN_SUFFIXES
from repro.errors import UserError
from repro.files.reading import COMPRESSION_SUFFIXES, format_suffix

SIDES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing", "heldout", "holdout"], "test"),
}
# These name a topic as often as a split.
TOPICS = {"dev", "eval", "testing"}
FILLERS = {"", "of", "set", "data", "split", "part", "shard", "raw"}
NOTES = {"readme", "license", "licence"}

DATA_SUFFIXES = {*RECORD_READERS, *TOKEN_SUFFIXES}
PLAIN_SUFFIXES = {"", ".txt", ".text", ".raw", ".tokens", *(f".{word}" for word in SIDES)}


class Split(NamedTuple):
    train: list[Path]
    val: list[Path]
    test: list[Path]


class Name(NamedTuple):
    """The name of a file or a folder, without its numbers."""

    folders: tuple[str, ...]
    words: tuple[str, ...]


class Mark(NamedTuple):
    """A word in a name that may be a split's."""

    word: str
    rest: Name
    stands_alone: bool
    """It is the whole name, or a whole field between dots."""


def split_files(files: list[Path], data: DataConfig, val_files: Sequence[Path] = ()) -> Split:
    """`val_files` are those of `data.val_path`. If there are any, no other file validates."""
    is_by_name = data.source == "files" and data.held_out and len(files) > 1
    sides = _sides_by_name(files) if is_by_name else ["train"] * len(files)
    if len(set(sides)) == 1:  # they are what the user asked for
        sides = ["train"] * len(files)
    split = group_by_side(files, sides)
    if val_files:
        named = {path.resolve() for path in val_files}
        train, val, test = ([f for f in side if f.resolve() not in named] for side in split)
        if split.train and not train:
            raise UserError(
                f"data.val_path={data.val_path} names every training file of data.path="
                f"{data.path}. Name fewer, or drop it to validate on data.val_fraction of them."
            )
        split = Split(train, list(val_files), val + test)
    if files and not split.train:
        raise UserError(
            f"data.path={data.path} holds only validation and test files. Add the training "
            "files, or train on these with data.held_out=false."
        )
    return split


def group_by_side(files: list[Path], sides: list[str]) -> Split:
    pairs = list(zip(files, sides, strict=True))
    return Split(*([path for path, side in pairs if side == wanted] for wanted in Split._fields))


def _sides_by_name(files: list[Path]) -> list[str]:
    """Holds a file out only if its name is plainly a split's.

    The likelier a type of file is to bear a title, the more its neighbours must confirm it.
    """
    names = relative_names(files)
    marks = [_marks(parts) for parts in names]
    own = [Name(parts[:-1], words(parts[-1])) for parts in names]
    content = [(n, found) for n, found in zip(own, marks, strict=True) if not NOTES & {*n.words}]
    # What every name comes to without its split, as "wiki" for wiki.train and wiki.valid.
    stems = [{name, *(mark.rest for mark in found)} for name, found in content]
    shared = set.intersection(*stems) if stems else set()
    every = [mark for found in marks for mark in found]
    used, whole_names = {mark.word for mark in every}, set(own)
    trained = {mark.rest for mark in every if SIDES[mark.word] == "train"}
    paired = {
        mark.rest
        for mark in every
        if mark.word == "train"
        or (mark.word == "training" and mark.stands_alone and mark.rest in shared)
    }
    are_all_marked = "train" in used and all(found for _, found in content)

    def is_split(mark: Mark, suffix: str) -> bool:
        if SIDES[mark.word] == "train":  # then titles inside a folder train/ say nothing
            return not mark.rest.words
        is_plain = mark.word not in TOPICS
        if suffix in DATA_SUFFIXES:
            return (
                mark.rest in trained
                or mark.rest in whole_names
                or not mark.rest.words
                or (is_plain and mark.stands_alone)
                or mark.word in ("val", "heldout", "holdout")
            )
        if suffix in PLAIN_SUFFIXES:
            is_at_top = mark.stands_alone and not mark.rest.folders
            return mark.rest in paired or (is_plain and (is_at_top or mark.rest in shared))
        return mark.rest in paired and mark.rest in shared

    def side(found: list[Mark], suffix: str) -> str:
        certain = [mark for mark in found if is_split(mark, suffix)]
        is_untitled = suffix in DATA_SUFFIXES or (
            suffix in PLAIN_SUFFIXES and not used.isdisjoint({"val", "valid"})
        )
        if not certain and are_all_marked and is_untitled:  # as owt_train.bin, wiki_test.bin
            certain = found[-1:]
        return SIDES[certain[0].word] if certain else "train"

    return [side(found, format_suffix(path)) for found, path in zip(marks, files, strict=True)]


def _marks(parts: tuple[str, ...]) -> list[Mark]:
    """Returns the last such word of each name in a path, from the outermost folder inwards."""
    marks = []
    for depth, part in enumerate(parts):
        part = re.sub(r"\b[0-9a-f]{8,}\b", "", part)  # the Hub ends a shard's name with a hash
        found, fields = words(part), [words(field) for field in part.split(".")]
        at = max((at for at, word in enumerate(found) if word in SIDES), default=None)
        if at is not None:
            rest = Name(parts[:depth], found[:at] + found[at + 1 :])
            marks.append(Mark(found[at], rest, (found[at],) in fields))
    return marks


def relative_names(files: list[Path]) -> list[tuple[str, ...]]:
    """Drops the folders that all files share, and extensions but for one as in corpus.test."""
    root, names = os.path.commonpath(files), []
    for path in files:
        bare = path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path
        bare = bare if bare.suffix[1:].lower() in SIDES else bare.with_suffix("")
        names.append(bare.relative_to(root).parts)
    return names


def words(name: str) -> tuple[str, ...]:
    found = (word.rstrip("0123456789") for word in re.split(r"[\W_]", name.lower()))
    return tuple(word for word in found if word not in FILLERS)
