"""Tokenises each corpus once, under a lock."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from repro.config.schema import Config, DataConfig
from repro.data.corpus import CACHE_FORMAT, Corpus, baseline_losses
from repro.data.discovery import is_saved_data_set
from repro.data.hub import PROGRESS_FILE, VALIDATION_NAMES, Progress, write_hub
from repro.data.sources import content_digest, read_pieces, source_files, validation_files
from repro.data.splits import Split, split_files
from repro.data.token_files import TOKEN_SUFFIXES, index_of
from repro.data.tokenizer import declared_end_token, load_tokenizer, tokenizer_file
from repro.data.writing import SIDE_FILES, Written, write_text, write_tokens
from repro.errors import UserError
from repro.files.reading import format_suffix
from repro.hashing import digest

log = logging.getLogger(__name__)

# Raise this whenever the same settings and files would give other tokens.
READER_VERSION = 2


def cache_root(config: Config) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "repro")
    return Path(config.run.cache_dir or os.environ.get("REPRO_CACHE") or user_cache).expanduser()


def prepare_corpus(
    data: DataConfig,
    root: Path,
    out_dirs: Sequence[Path] = (),
    find_other: Callable[[DataConfig, str, Path], Path | None] | None = None,
) -> Corpus:
    """Returns the cached corpus, and tokenises it first if need be.

    `out_dirs` are left out of a folder of text, as the cache and any sweep's folder are.
    `find_other` may name another folder of the cache that holds the same tokens.
    """
    data, outputs = _saved_as_files(data), [root, *out_dirs]
    files = source_files(data, outputs)
    val_files = validation_files(data, outputs)
    split = split_files(files, data, val_files)
    _announce(split, data)
    local_tokenizer = tokenizer_file(data.tokenizer)
    contents = content_digest(files + ([local_tokenizer] if local_tokenizer else []))
    folder = root.absolute() / "tokens" / _key(data, files, val_files, split, contents)
    if find_other and not Corpus.open(folder):
        folder = find_other(data, contents, folder) or folder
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
            return Corpus.open(folder) or _build(data, split, folder)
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
            offered = [path / name for name in VALIDATION_NAMES if is_saved_data_set(path / name)]
            has_val = offered and data.held_out and folder == path / "train"
            val_path = str(offered[0]) if has_val else None
            return replace(data, source="files", path=str(folder), val_path=val_path)
    return data


def _announce(split: Split, data: DataConfig) -> None:
    by_name = [] if data.val_path else split.val
    for files, fate in ((by_name, "validate"), (split.test, "are left out")):
        if files:
            log.info(
                "By their names, %d file(s) %s, such as %s. data.held_out=false trains on all.",
                len(files), fate, files[0],
            )  # fmt: skip


def _key(
    data: DataConfig, files: list[Path], val_files: list[Path], split: Split, contents: str
) -> str:
    """Hashes all that decides the tokens. Defaults are left out, so new settings keep keys."""
    settings = {f.name: v for f in fields(data) if (v := getattr(data, f.name)) != f.default}
    side_of = {path: side for side, paths in split._asdict().items() for path in paths}
    indices = [index for path in (*files, *val_files) if (index := index_of(path))]
    end_token = declared_end_token(data.tokenizer) if tokenizer_file(data.tokenizer) else None
    others = content_digest(val_files + indices)
    sides = [side_of.get(path) for path in files]
    return digest([READER_VERSION, settings, contents, others, sides, end_token])


def _build(data: DataConfig, split: Split, folder: Path) -> Corpus:
    if Progress.read(folder) is None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    try:
        written = _write(data, split, folder)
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


def _write(data: DataConfig, split: Split, folder: Path) -> Written:
    if data.source == "hub":
        return write_hub(data, folder)
    train, val, _ = split
    files = train + val
    token_files = [path for path in files if format_suffix(path) in TOKEN_SUFFIXES]
    if len(token_files) == len(files):
        return write_tokens(split, data, folder)
    if token_files:
        named = f"data.path={data.path}" + (f" with {data.val_path}" if data.val_path else "")
        raise UserError(
            f"{named} holds both text and {format_suffix(token_files[0])} token files. Name one "
            f"kind with a glob, such as '*{format_suffix(token_files[0])}'."
        )
    tokenizer = load_tokenizer(data, lambda: read_pieces(data, train), folder)
    val_pieces = read_pieces(data, val) if val else None
    return write_text(read_pieces(data, train), tokenizer, data, folder, val_pieces)


def _write_meta(data: DataConfig, written: Written, folder: Path) -> None:
    """Writes meta.json. It comes last, because a folder without it counts as unfinished."""
    paths = [folder / name for name in SIDE_FILES]
    counts = [path.stat().st_size // np.dtype(written.dtype).itemsize for path in paths]
    if min(counts) < 3:
        name = data.val_path if data.val_path and counts[1] < 3 else data.path
        raise UserError(
            f"{name or 'The corpus'} is too small: it holds {counts[0]} training and "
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
