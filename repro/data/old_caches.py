"""Checks, once, that a cache from repro 0.1.0 holds what its files give today."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from repro.config.schema import DataConfig
from repro.data.corpus import Corpus
from repro.data.sources import read_pieces
from repro.data.token_files import LLMC_MAGIC, TOKEN_SUFFIXES, read_layout
from repro.data.tokenizer import misread_end_token
from repro.errors import UserError
from repro.files.reading import format_suffix, open_bytes

log = logging.getLogger(__name__)

CHECK_FILE = "checked.json"


def is_misread(corpus: Corpus, data: DataConfig, files: list[Path]) -> bool:
    """Tells whether the cached tokens must not be used. The answer is stored beside them."""
    with suppress(OSError, ValueError, KeyError):
        return bool(json.loads((corpus.folder / CHECK_FILE).read_bytes())["misread"])
    try:
        reason = _find_misreading(corpus, data, files)
    except UserError:
        log.warning("Not using the tokens that an older repro cached in %s.", corpus.folder)
        return True  # not recorded, as the cause may pass; reading again reports it
    if reason:
        log.warning(
            "An older repro misread %s, so the tokens in %s are not used. Runs that trained on "
            "them will train again.", reason, corpus.folder,
        )  # fmt: skip
    with suppress(OSError):  # a shared cache may be read-only
        mark_checked(corpus.folder, reason)
    return reason is not None


def mark_checked(folder: Path, misread: str | None = None) -> None:
    (folder / CHECK_FILE).write_text(json.dumps({"format": 1, "misread": misread}), "utf-8")


def _find_misreading(corpus: Corpus, data: DataConfig, files: list[Path]) -> str | None:
    """Reads, but does not tokenise. Files that are now refused raise their error."""
    if data.source == "files" and format_suffix(files[0]) in TOKEN_SUFFIXES:
        for path in files:
            with open_bytes(path) as stream:
                was_known = stream.peek().startswith(LLMC_MAGIC)
                count = read_layout(stream, path, data)[1]
            if format_suffix(path) == ".npy" or (count and not was_known):
                return str(path)
        return None
    end = misread_end_token(corpus.folder / "tokenizer.json")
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
