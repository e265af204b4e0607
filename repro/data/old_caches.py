"""Finds the tokens that repro 0.1.0 or 0.2.0 cached, and checks once that it read them right.

Runs are named by their tokens, so a sweep resumes only if those are used.
"""

import json
import logging
import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np

from repro.config.identity import digest
from repro.config.schema import DataConfig
from repro.data import tokenizer
from repro.data.corpus import Corpus
from repro.data.documents import holds_lines
from repro.data.hub import HubReader, Progress
from repro.data.lines import TITLE
from repro.data.sources import read_pieces
from repro.data.splits import (
    DATA_SUFFIXES,
    SIDES,
    Split,
    group_by_side,
    relative_names,
    split_files,
    words,
)
from repro.data.token_files import LLMC_MAGIC, TOKEN_SUFFIXES, index_of, read_layout
from repro.errors import UserError
from repro.files.reading import format_suffix, open_bytes

log = logging.getLogger(__name__)

# Any other setting entered a key only when it was off its default.
FIRST_SETTINGS = {
    "source", "path", "subset", "split", "revision", "column", "encoding", "tokenizer",
    "vocab_size", "max_tokens", "val_fraction",
}  # fmt: skip
# Both releases ended documents with the first of these that was in the vocabulary.
END_TOKENS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "[SEP]")
SAMPLE_TOKENS = 2**16


class CannotCheck(Exception):
    """The Hub, or whatever else would tell, gave no answer."""


def find_old_cache(data: DataConfig, files: list[Path], contents: str, new: Path) -> Path | None:
    """Returns an older folder that can stand for `new`. It may hold an unfinished Hub read."""
    split = split_files(files, data)
    for name in (key := _key(data, files, split, contents), f"{key}-2"):
        folder = new.with_name(name)
        if _holds_tokens(folder) and _is_sound(folder, data, files, new.name):
            return folder
    for old in (_split_of_0_2(files, data), _split_of_0_1(files)):
        folder = new.with_name(_key(data, files, old, contents))
        if old != split and _holds_tokens(folder):
            sides = zip(old, split, strict=True)
            moved = min(path for was, now in sides for path in {*was} - {*now})
            _warn(f"the name of {moved} (data.val_path names validation files)", folder)
    return None


def _holds_tokens(folder: Path) -> bool:
    return folder.is_dir() and bool(Corpus.open(folder) or Progress.read(folder))


def _warn(misread: str, folder: Path) -> None:
    log.warning(
        "An older repro misread %s, so the tokens in %s are not used. Runs that trained on them "
        "will train again.", misread, folder,
    )  # fmt: skip


def _key(data: DataConfig, files: list[Path], split: Split, contents: str) -> str:
    settings = {
        field.name: getattr(data, field.name)
        for field in fields(data)
        if field.name in FIRST_SETTINGS or getattr(data, field.name) != field.default
    }
    if split != _split_of_0_1(files):
        val, test = set(split.val), set(split.test)
        settings["sides"] = [(path in val, path in test) for path in files]
    return digest([1, settings, contents])


def _split_of_0_1(files: list[Path]) -> Split:
    """0.1.0 held out only a .bin with "val" in its name."""
    bins = [path for path in files if format_suffix(path) == ".bin"]
    val = {path for path in bins if "val" in re.split("[_.]", path.name.lower())}
    sides = ["val" if path in val else "train" for path in files]
    return group_by_side(files, sides) if "train" in sides else Split(files, [], [])


def _split_of_0_2(files: list[Path], data: DataConfig) -> Split:
    """0.2.0 took nearly any word of a name for a split."""
    if data.source != "files" or not data.held_out or len(files) < 2:
        return Split(files, [], [])
    names = [[words(part) for part in parts] for parts in relative_names(files)]
    has_train = any(SIDES.get(word) == "train" for name in names for part in name for word in part)
    sides = []
    for path, name in zip(files, names, strict=True):
        if has_train or format_suffix(path) in DATA_SUFFIXES:
            found = [word for part in name for word in part]
        else:
            found = [word for part in name for word in part[-1:] if word not in ("dev", "eval")]
        sides.append(next((SIDES[word] for word in reversed(found) if word in SIDES), "train"))
    return group_by_side(files, sides) if len(set(sides)) > 1 else Split(files, [], [])


def _is_sound(folder: Path, data: DataConfig, files: list[Path], key: str) -> bool:
    """Tells whether the tokens can be used. The answer is stored beside them, under today's key."""
    record = folder / f"checked-{key}.json"
    # 0.2.0 left checked.json in its own caches, and in those of 0.1.0 that it had checked.
    checked, checked_by_0_2 = _verdict(record), _verdict(folder / "checked.json")
    if checked is not None or checked_by_0_2 is False:
        return bool(checked)
    corpus, reason = Corpus.open(folder), None
    try:
        if corpus and checked_by_0_2 is None:
            reason = _misread_by_0_1(corpus, data, files)
        reason = reason or _misread_layout(data, files) or _misread_unless_offline(folder, data)
    except UserError:
        log.warning("Not using the tokens that an older repro cached in %s.", folder)
        return False  # not recorded, as the cause may pass; reading again reports it
    except CannotCheck as error:
        log.warning("Using the tokens that an older repro cached in %s. %s", folder, error)
        return True
    if reason:
        _warn(reason, folder)
    with suppress(OSError):  # a shared cache may be read-only
        record.write_text(json.dumps({"format": 1, "misread": reason}), "utf-8")
    return reason is None


def _verdict(record: Path) -> bool | None:
    with suppress(OSError, ValueError, KeyError):
        return not json.loads(record.read_bytes())["misread"]
    return None


def _misread_by_0_1(corpus: Corpus, data: DataConfig, files: list[Path]) -> str | None:
    """Reads, but does not tokenise. Files that are now refused raise their error."""
    if data.source == "files" and format_suffix(files[0]) in TOKEN_SUFFIXES:
        for path in files:
            with open_bytes(path) as stream:
                was_known = stream.peek().startswith(LLMC_MAGIC) or index_of(path)
                count = read_layout(stream, path, data)[1]
            if format_suffix(path) == ".npy" or (count and not was_known):
                return str(path)
        return None
    end = None
    if saved := _saved_tokenizer(corpus.folder):
        end = saved[1] if tokenizer.can_spell(*saved) else None
    if data.source == "hub":
        if end:
            log.warning(
                "An older repro cached these tokens, and stored any literal %s in the text as the "
                "end of a document. They are used as they are. To tokenise again, delete %s.",
                end, corpus.folder,
            )  # fmt: skip
        return None
    if end or data.source == "files":
        room = 8 * (corpus.train_tokens + corpus.val_tokens) if data.max_tokens else float("inf")
        for piece in read_pieces(data, files):
            if end and end in piece.text:
                return f"a literal {end} in the text"
            if (room := room - len(piece.text)) < 0:
                break
    return None


def _misread_layout(data: DataConfig, files: list[Path]) -> str | None:
    """Both releases ignored an .idx, and took every row for a document."""
    if data.source != "files":
        return None
    train, val, _ = split_files(files, data)
    for path in train + val:
        if format_suffix(path) in TOKEN_SUFFIXES:
            with open_bytes(path) as stream:
                width = read_layout(stream, path, data)[0].itemsize
            if index_of(path) and width != np.dtype(data.token_dtype or "uint16").itemsize:
                return f"the width of the tokens in {path}"
        elif holds_lines(path, data):
            return f"the lines of {path} as documents"
    return None


def _misread_unless_offline(folder: Path, data: DataConfig) -> str | None:
    """Makes the checks that may need the Hub. One that fails does not keep the other from it."""
    unanswered = None
    for check in (_misread_end_token, _misread_hub_rows):
        try:
            if reason := check(folder, data):
                return reason
        except CannotCheck as error:
            unanswered = error
    if unanswered:
        raise unanswered
    return None


def _misread_end_token(folder: Path, data: DataConfig) -> str | None:
    if data.tokenizer == "bpe" or not (saved := _saved_tokenizer(folder)):
        return None
    try:
        own = tokenizer.load(data.tokenizer)[1]
    except UserError as error:
        raise CannotCheck(f"Their end token, {saved[1]}, could not be checked: {error}") from error
    return None if own == saved[1] else f"{saved[1]} as the end token, which is {own}"


def _misread_hub_rows(folder: Path, data: DataConfig) -> str | None:
    if data.source != "hub":
        return None
    documents = _first_documents(folder)
    if any("\n" in text for text in documents):
        return None
    try:
        are_lines = HubReader(data, patience=0).has_lines()
    except UserError as error:
        are_lines = sum(bool(TITLE.fullmatch(text)) for text in documents) > 1
        if not are_lines:
            raise CannotCheck("The Hub could not be asked whether its rows are lines.") from error
    return f"the lines of {data.path} as documents" if are_lines else None


def _first_documents(folder: Path) -> list[str]:
    path = folder / "train.bin"
    if not (saved := _saved_tokenizer(folder)):
        text = np.fromfile(path, np.uint8, SAMPLE_TOKENS).tobytes()
        return [part.decode(errors="replace") for part in text.split(b"\xff")]
    backend, end = saved
    dtype = np.min_scalar_type(max(backend.get_vocab().values()))
    tokens = np.fromfile(path, dtype, SAMPLE_TOKENS)
    parts = np.split(tokens, np.flatnonzero(tokens == backend.token_to_id(end)))
    return backend.decode_batch([part.tolist() for part in parts])


def _saved_tokenizer(folder: Path) -> tuple[tokenizer.Backend, str] | None:
    """Returns the tokenizer that is saved beside the tokens, and the end token that they have."""
    if not (folder / "tokenizer.json").is_file():
        return None
    backend = tokenizer.read_backend(str(folder))
    vocabulary = backend.get_vocab()
    end = next((token for token in END_TOKENS if token in vocabulary), END_TOKENS[0])
    return backend, tokenizer.set_up(backend, end)
