"""Streams files that are already tokens: nanoGPT's, llm.c's, Megatron's and NumPy's."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from repro.config.schema import DataConfig
from repro.errors import UserError
from repro.files.reading import format_suffix, open_bytes

TOKEN_SUFFIXES = {".bin", ".npy"}
CHUNK_BYTES = 2**22
MAX_VOCABULARY = 2**24
# Shards from llm.c and modded-nanogpt start with 256 int32s: a magic number, a version, a count.
LLMC_MAGIC = np.array([20240520, 1], "<i4").tobytes()
LLMC_DTYPES = {LLMC_MAGIC: "<u2", np.array([20240801, 7], "<i4").tobytes(): "<u4"}
# Megatron's .idx starts with a magic string, a version, the tokens' type and a count of sequences.
INDEX_MAGIC = b"MMIDIDX\0\0"
INDEX_HEADER = struct.Struct("<9sQBQ")
INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
DTYPE_HINT = "Name their type, as in data.token_dtype=uint16 (or uint8, uint32, int32, int64)."


def read_tokens(path: Path, data: DataConfig) -> Iterator[np.ndarray]:
    with open_bytes(path) as stream:
        dtype, promised = read_layout(stream, path, data)
        count, limit = 0, data.vocab_size or MAX_VOCABULARY
        while chunk := stream.read(CHUNK_BYTES):
            if len(chunk) % dtype.itemsize:
                raise UserError(
                    f"{path} is cut short, or does not hold {8 * dtype.itemsize}-bit tokens. "
                    + DTYPE_HINT
                )
            tokens = np.frombuffer(chunk, dtype)
            if tokens.min() < 0:
                raise UserError(f"{path} holds {tokens.min()}, which is no token. Remove padding.")
            if int(tokens.max()) >= limit:
                bound = f"data.vocab_size={limit}" if data.vocab_size else f"the limit of {limit:,}"
                raise UserError(f"{path} holds token {tokens.max()}, beyond {bound}.")
            count += len(tokens)
            yield tokens
    if promised and count != promised:
        raise UserError(
            f"{path} holds {count:,} tokens, but its {'.idx' if index_of(path) else 'header'} says "
            f"{promised:,}. Check that it is whole."
        )


def read_layout(stream: io.BufferedReader, path: Path, data: DataConfig) -> tuple[np.dtype, int]:
    """Reads past any header. Returns the tokens' type, and their count or 0 if it is not stated."""
    if index := index_of(path):
        return _indexed_layout(index)
    head = stream.peek()
    if head[:8] in LLMC_DTYPES:
        return np.dtype(LLMC_DTYPES[head[:8]]), int.from_bytes(stream.read(1024)[8:12], "little")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy_layout(stream, path)
    if data.token_dtype is not None:
        return np.dtype(data.token_dtype).newbyteorder("<"), 0
    if format_suffix(path) == ".npy":
        raise UserError(f"{path} has no NumPy header to say how wide its tokens are. {DTYPE_HINT}")
    if _is_another_width(np.frombuffer(head, "<u2", len(head) // 2)):
        raise UserError(f"{path} does not seem to hold 16-bit tokens. {DTYPE_HINT}")
    return np.dtype("<u2"), 0


def index_of(path: Path) -> Path | None:
    """Returns the .idx that Megatron wrote beside a .bin, if there is one."""
    index = path.with_suffix(".idx")
    if path.suffix != ".bin" or not (path.is_file() and index.is_file()):
        return None
    with open_bytes(index) as stream:
        return index if stream.peek().startswith(INDEX_MAGIC) else None


def _indexed_layout(index: Path) -> tuple[np.dtype, int]:
    try:
        with open_bytes(index) as stream:
            _, version, code, count = INDEX_HEADER.unpack(stream.read(INDEX_HEADER.size))
        # Each sequence has a 4-byte length and an 8-byte offset. Megatron puts a count of
        # documents before them, and fairseq does not.
        is_fairseq = index.stat().st_size == INDEX_HEADER.size + 12 * count
        start = INDEX_HEADER.size + (0 if is_fairseq else 8)
        lengths = np.memmap(index, "<i4", "r", start, (count,))
    except (struct.error, ValueError, OverflowError) as error:
        raise UserError(f"{index} is cut short. Copy or make it again.") from error
    if version != 1 or code not in INDEX_DTYPES:
        raise UserError(
            f"{index} has version {version} and type {code}, so it is no index of integer tokens "
            "that repro knows. Move it away, and name the type with data.token_dtype=..."
        )
    return np.dtype(INDEX_DTYPES[code]), int(lengths.sum(dtype=np.int64))


def _npy_layout(stream: io.BufferedReader, path: Path) -> tuple[np.dtype, int]:
    npy = np.lib.format
    try:
        is_first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(stream)
    except ValueError as error:
        raise UserError(f"{path} is not a whole NumPy file: {error}") from error
    if dtype.kind not in "iu" or by_columns:
        raise UserError(
            f"{path} holds {dtype}{' in Fortran order' * by_columns}, not a run of tokens. Save "
            "them with numpy.save(path, tokens.astype('uint32').ravel())."
        )
    return dtype, int(np.prod(shape))


def _is_another_width(tokens: np.ndarray) -> bool:
    if len(tokens) < 64 or tokens.max() <= 3:
        return False
    # Wider integers read as tokens that alternate with their upper halves, which are small.
    if tokens[1::2].max() <= (15 if tokens.max() > 255 else 3):
        return True
    # Pairs of bytes read as tokens whose two halves are alike, and leave some values unused.
    low, high = (np.bincount(half, minlength=256) for half in (tokens & 255, tokens >> 8))
    are_alike = np.minimum(low, high).sum() > 0.75 * len(tokens)
    return bool(are_alike and high[4:].any() and np.count_nonzero(low) < 245)
