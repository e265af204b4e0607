"""Writes a corpus's train.bin and val.bin, in constant memory."""

import shutil
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from repro.config.schema import DataConfig
from repro.data.documents import Piece
from repro.data.splits import Split
from repro.data.token_files import CHUNK_BYTES, read_tokens
from repro.data.tokenizer import Tokenizer
from repro.errors import UserError

BATCH_CHARACTERS = 2**20
BATCHES_AHEAD = 2
SIDE_FILES = ("train.bin", "val.bin")


class Written(NamedTuple):
    vocab_size: int
    dtype: str
    split_by: str


def write_text(
    pieces: Iterator[Piece],
    tokenizer: Tokenizer,
    data: DataConfig,
    folder: Path,
    val_pieces: Iterator[Piece] | None = None,
) -> Written:
    for name in SIDE_FILES:
        (folder / name).write_bytes(b"")
    if val_pieces is None:
        append_text(pieces, tokenizer, data, folder)
        return split_text(tokenizer, data, folder)
    append_text(pieces, tokenizer, data, folder, only="train.bin")
    append_text(val_pieces, tokenizer, data, folder, only="val.bin")
    return written_apart(tokenizer, "file")


def written_apart(tokenizer: Tokenizer, split_by: str) -> Written:
    """Describes tokens whose two sides came from different sources."""
    return Written(tokenizer.vocab_size, _dtype(tokenizer).name, split_by)


def append_text(
    pieces: Iterator[Piece],
    tokenizer: Tokenizer,
    data: DataConfig,
    folder: Path,
    on_document: Callable[[tuple[int, int]], None] | None = None,
    only: str | None = None,
) -> None:
    """Tokenises documents into both files.

    A hash picks each one's side, so duplicates stay together.

    `only` names the file that takes them all instead. `on_document` gets the two files' sizes.
    """
    dtype = _dtype(tokenizer)
    end = np.array([tokenizer.end_token], dtype).tobytes()
    limit = data.max_tokens or np.inf
    with (folder / "train.bin").open("ab") as train, (folder / "val.bin").open("ab") as val:
        size = (folder / only).stat().st_size if only else train.tell() + val.tell()
        side, written = None, size // dtype.itemsize
        if written >= limit:
            return
        with tqdm(
            desc="tokenising", total=data.max_tokens, initial=written, unit="tok",
            unit_scale=True, disable=None,
        ) as bar:  # fmt: skip
            for piece, tokens in _encoded(pieces, tokenizer):
                if side is None:
                    is_drawn = zlib.crc32(piece.text.encode()) < data.val_fraction * 2**32
                    side = val if (only == "val.bin" if only else is_drawn) else train
                side.write(tokens.astype(dtype).tobytes() + end * piece.ends_document)
                written += len(tokens) + piece.ends_document
                bar.update(len(tokens) + piece.ends_document)
                if piece.ends_document and on_document:
                    side.flush()
                    on_document((train.tell(), val.tell()))
                side = None if piece.ends_document else side
                if written >= limit:
                    break


def is_well_split(folder: Path, data: DataConfig) -> bool:
    train, val = ((folder / name).stat().st_size for name in SIDE_FILES)
    return data.val_fraction / 3 <= val / max(1, train + val) <= min(3 * data.val_fraction, 0.6)


def split_text(
    tokenizer: Tokenizer, data: DataConfig, folder: Path, *, keep_whole: bool = False
) -> Written:
    dtype, split_by = _dtype(tokenizer), "document"
    if not is_well_split(folder, data):
        split_by = _split_tail(folder, dtype, data.val_fraction, tokenizer.end_token, keep_whole)
    return Written(tokenizer.vocab_size, dtype.name, split_by)


def _dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocab_size - 1)


def _encoded(pieces: Iterator[Piece], tokenizer: Tokenizer) -> Iterator[tuple[Piece, np.ndarray]]:
    """Tokenises batches on every core, while this thread reads the next."""
    pending: deque[tuple[list[Piece], Future[list[np.ndarray]]]] = deque()
    failure = None
    with ThreadPoolExecutor(BATCHES_AHEAD) as pool:
        while True:
            batch, size = [], 0
            try:
                while size < BATCH_CHARACTERS and (piece := next(pieces, None)):
                    batch.append(piece)
                    size += len(piece.text)
            except UserError as error:  # what came before it is kept, and may be enough
                failure = error
            pending.append((batch, pool.submit(tokenizer.encode, [piece.text for piece in batch])))
            is_last = size < BATCH_CHARACTERS
            while len(pending) > (0 if is_last else BATCHES_AHEAD):
                batch, encoded = pending.popleft()
                yield from zip(batch, encoded.result(), strict=True)
            if failure:
                raise failure
            if is_last:
                return


def write_tokens(split: Split, data: DataConfig, folder: Path) -> Written:
    def chunks(paths: list[Path], budget: int | None) -> Iterator[np.ndarray]:
        for path in paths:
            for tokens in read_tokens(path, data):
                yield tokens[:budget]
                if budget is not None and (budget := budget - len(tokens)) <= 0:
                    return

    sides = [(split.train, data.max_tokens), (split.val, None)]
    largest = max((int(c.max()) for side in sides for c in chunks(*side)), default=0)
    dtype = np.dtype("<u2" if largest < 2**16 else "<u4")
    for name, side in zip(SIDE_FILES, sides, strict=True):
        with (folder / name).open("wb") as stream:
            stream.writelines(tokens.astype(dtype).tobytes() for tokens in chunks(*side))
    has_both = data.val_path or all((folder / name).stat().st_size for name in SIDE_FILES)
    split_by = "file" if has_both else _split_tail(folder, dtype, data.val_fraction, None)
    return Written(data.vocab_size or largest + 1, dtype.name, split_by)


def _split_tail(
    folder: Path, dtype: np.dtype, fraction: float, end_token: int | None, keep_whole: bool = False
) -> str:
    """Moves the last tokens to validation, from a document's start if one is near.

    With `keep_whole`, that start may be as far as a quarter of the corpus away.
    """
    width = dtype.itemsize
    with (folder / "train.bin").open("r+b") as train, (folder / "val.bin").open("r+b") as val:
        train.seek(0, 2)
        shutil.copyfileobj(val, train)
        total = train.tell() // width
        cut = total - round(fraction * total)
        reach = min(total // 4 if keep_whole else (total - cut) // 2, CHUNK_BYTES)
        train.seek((cut - reach) * width)
        nearby = np.frombuffer(train.read(2 * reach * width), dtype)
        starts = np.flatnonzero(nearby == end_token) + 1 + cut - reach
        starts = starts[starts < total]
        if len(starts):
            cut = int(starts[np.abs(starts - cut).argmin()])
        train.seek(cut * width)
        val.seek(0)
        shutil.copyfileobj(train, val)
        val.truncate()
        train.truncate(cut * width)
    return "document" if len(starts) else "position"
