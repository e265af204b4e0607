"""Finds the Hub tokens that 0.1.0 or 0.2.0 cached, and checks once that it read them right.

Runs are named by their tokens. A local corpus is simply tokenised again, to the same tokens. A Hub
data set may have changed since, or be out of reach, so its old tokens are used.
"""

import json
import logging
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np

from repro.config.schema import DataConfig
from repro.data import tokenizer
from repro.data.corpus import Corpus
from repro.data.hub import HubReader, Progress
from repro.data.lines import TITLE
from repro.errors import UserError
from repro.hashing import digest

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


def find_hub_cache(data: DataConfig, contents: str, new: Path) -> Path | None:
    """Returns an older folder that can stand for `new`. It may hold an unfinished read."""
    if data.source != "hub":
        return None
    settings = {
        field.name: getattr(data, field.name)
        for field in fields(data)
        if field.name in FIRST_SETTINGS or getattr(data, field.name) != field.default
    }
    for name in (key := digest([1, settings, contents]), f"{key}-2"):
        folder = new.with_name(name)
        holds_tokens = folder.is_dir() and (Corpus.open(folder) or Progress.read(folder))
        if holds_tokens and _is_sound(folder, data, new.name):
            return folder
    return None


def _is_sound(folder: Path, data: DataConfig, key: str) -> bool:
    """Tells whether the tokens can be used. The answer is stored beside them, under today's key."""
    record = folder / f"checked-{key}.json"
    # 0.2.0 left checked.json in its own caches, and in those of 0.1.0 that it had checked.
    checked, checked_by_0_2 = _verdict(record), _verdict(folder / "checked.json")
    if checked is not None or checked_by_0_2 is False:
        return bool(checked)
    try:
        if checked_by_0_2 is None and Corpus.open(folder):
            _warn_of_literal_end_tokens(folder)
        reason = _misread_unless_offline(folder, data)
    except UserError:
        log.warning("Not using the tokens that an older repro cached in %s.", folder)
        return False  # not recorded, as the cause may pass; reading again reports it
    except CannotCheck as error:
        log.warning("Using the tokens that an older repro cached in %s. %s", folder, error)
        return True
    if reason:
        log.warning(
            "An older repro misread %s, so the tokens in %s are not used. Runs that trained on "
            "them will train again.", reason, folder,
        )  # fmt: skip
    with suppress(OSError):  # a shared cache may be read-only
        record.write_text(json.dumps({"format": 1, "misread": reason}), "utf-8")
    return reason is None


def _verdict(record: Path) -> bool | None:
    with suppress(OSError, ValueError, KeyError):
        return not json.loads(record.read_bytes())["misread"]
    return None


def _warn_of_literal_end_tokens(folder: Path) -> None:
    if (saved := _saved_tokenizer(folder)) and tokenizer.can_spell(*saved):
        log.warning(
            "An older repro cached these tokens, and stored any literal %s in the text as the "
            "end of a document. They are used as they are. To tokenise again, delete %s.",
            saved[1], folder,
        )  # fmt: skip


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
