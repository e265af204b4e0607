"""Tokenises each corpus once, under a lock."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from repro.config.identity import digest
from repro.config.schema import Config, DataConfig
from repro.data.corpus import CACHE_FORMAT, Corpus, baseline_losses
from repro.data.discovery import Split, is_saved_data_set, split_files
from repro.data.hub import PROGRESS_FILE, Progress, write_hub
from repro.data.old_caches import is_misread, mark_checked
from repro.data.sources import content_digest, read_pieces, source_files
from repro.data.token_files import TOKEN_SUFFIXES
from repro.data.tokenizer import load_tokenizer, tokenizer_file
from repro.data.writing import SIDE_FILES, Written, write_text, write_tokens
from repro.errors import UserError
from repro.files.reading import format_suffix

log = logging.getLogger(__name__)

# Any other setting enters a cache's key only when it is off its default.
FIRST_SETTINGS = {
    "source", "path", "subset", "split", "revision", "column", "encoding", "tokenizer",
    "vocab_size", "max_tokens", "val_fraction",
}  # fmt: skip


def cache_root(config: Config) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "repro")
    return Path(config.run.cache_dir or os.environ.get("REPRO_CACHE") or user_cache).expanduser()


def prepare_corpus(data: DataConfig, root: Path, out_dirs: Sequence[Path] = ()) -> Corpus:
    """Returns the cached corpus, and tokenises it first if need be.

    `out_dirs` are left out of a folder of text, as the cache and any sweep's folder are.
    """
    data = _saved_as_files(data)
    files = source_files(data, [root, *out_dirs])
    split = split_files(files, data)
    _announce(split)
    folder = root.absolute() / "tokens" / _key(data, files, split)
    if (corpus := Corpus.open(folder)) and is_misread(corpus, data, files):
        # Beside the old tokens, which a running sweep may still be reading.
        folder = folder.with_name(f"{folder.name}-2")
    if corpus := Corpus.open(folder):
        return corpus
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Another command is tokenising this corpus. Waiting for it.")
            lock.acquire()
        try:
            return Corpus.open(folder) or _build(data, files, folder)
        finally:
            lock.release()
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {root}: {error.strerror}. Free some space, or choose "
            "another folder with run.cache_dir=..."
        ) from error


def _saved_as_files(data: DataConfig) -> DataConfig:
    """Reads what `save_to_disk` wrote as plain files, since `datasets` cannot stream it."""
    path = Path(str(data.path)).expanduser()
    for folder in (path / data.split, path):
        if data.source == "hub" and is_saved_data_set(folder):
            return replace(data, source="files", path=str(folder))
    return data


def _announce(split: Split) -> None:
    for files, fate in ((split.val, "validate"), (split.test, "are left out")):
        if files:
            log.info(
                "By their names, %d file(s) %s, such as %s. data.held_out=false trains on all.",
                len(files), fate, files[0],
            )  # fmt: skip


def _key(data: DataConfig, files: list[Path], split: Split) -> str:
    """Names the cache's folder as 0.1.0 did, unless something newer changes the tokens."""
    settings = {
        field.name: getattr(data, field.name)
        for field in fields(data)
        if field.name in FIRST_SETTINGS or getattr(data, field.name) != field.default
    }
    local_tokenizer = tokenizer_file(data.tokenizer)
    contents = content_digest(files + ([local_tokenizer] if local_tokenizer else []))
    first_val = [
        path
        for path in files
        if format_suffix(path) == ".bin" and "val" in re.split("[_.]", path.name.lower())
    ]
    if split.test or split.val != (first_val if len(first_val) < len(files) else []):
        val, test = set(split.val), set(split.test)
        settings["sides"] = [(path in val, path in test) for path in files]
    return digest([CACHE_FORMAT, settings, contents])


def _build(data: DataConfig, files: list[Path], folder: Path) -> Corpus:
    if Progress.read(folder) is None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    try:
        written = _write(data, files, folder)
        mark_checked(folder)
        _write_meta(data, written, folder)
    except BaseException:
        if (folder / PROGRESS_FILE).exists():
            log.info("The tokens so far are kept in %s. The same command goes on.", folder)
        else:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / PROGRESS_FILE).unlink(missing_ok=True)
    corpus = Corpus.open(folder)
    assert corpus is not None
    return corpus


def _write(data: DataConfig, files: list[Path], folder: Path) -> Written:
    if data.source == "hub":
        return write_hub(data, folder)
    token_files = [path for path in files if format_suffix(path) in TOKEN_SUFFIXES]
    if len(token_files) == len(files):
        return write_tokens(files, data, folder)
    if token_files:
        raise UserError(
            f"data.path={data.path} holds both text and {format_suffix(token_files[0])} token "
            f"files. Name one kind with a glob, such as '*{format_suffix(token_files[0])}'."
        )
    train, val, _ = split_files(files, data)
    tokenizer = load_tokenizer(data, lambda: read_pieces(data, train), folder)
    val_pieces = read_pieces(data, val) if val else None
    return write_text(read_pieces(data, train), tokenizer, data, folder, val_pieces)


def _write_meta(data: DataConfig, written: Written, folder: Path) -> None:
    """Writes meta.json. It comes last, because a folder without it counts as unfinished."""
    paths = [folder / name for name in SIDE_FILES]
    counts = [path.stat().st_size // np.dtype(written.dtype).itemsize for path in paths]
    if min(counts) < 3:
        raise UserError(
            f"{data.path or 'The corpus'} is too small: it holds {counts[0]} training and "
            f"{counts[1]} validation tokens. Add more text."
        )
    hashes = []
    for path in paths:
        with path.open("r+b") as stream:
            hashes.append(hashlib.file_digest(stream, "sha256").hexdigest())
            os.fsync(stream.fileno())
    train, val = (np.memmap(path, written.dtype, mode="r") for path in paths)
    unigram_loss, bigram_loss = baseline_losses(train, val, written.vocab_size)
    meta = {
        "format": CACHE_FORMAT,
        "fingerprint": digest([hashes, written.vocab_size]),
        **written._asdict(),
        "train_tokens": counts[0],
        "val_tokens": counts[1],
        "unigram_loss": unigram_loss,
        "bigram_loss": bigram_loss,
    }
    (folder / "meta.json").write_text(json.dumps(meta, indent=1), encoding="utf-8")
