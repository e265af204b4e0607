"""Tokenises a Hub data set so that an interrupted command goes on where it stopped."""

import json
import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from repro.config.schema import DataConfig
from repro.data.documents import Piece, document
from repro.data.hub import HubReader, Position
from repro.data.tokenizer import load_tokenizer
from repro.data.writing import SIDE_FILES, Written, append_text, is_well_split, split_text

log = logging.getLogger(__name__)

PROGRESS_FILE = "progress.json"
SAVE_SECONDS = 10.0


@dataclass
class Progress:
    """How far the read had got at the end of a document. The token files may be longer."""

    commit: str | None
    position: tuple[int, int] = (0, 0)
    sizes: tuple[int, int] = (0, 0)
    format: int = 1

    @classmethod
    def read(cls, folder: Path) -> "Progress | None":
        try:
            saved = cls(**json.loads((folder / PROGRESS_FILE).read_bytes()))
            sides = zip(SIDE_FILES, saved.sizes, strict=True)
            is_whole = all((folder / name).stat().st_size >= size for name, size in sides)
        except (FileNotFoundError, ValueError, TypeError):
            return None
        return saved if is_whole and saved.format == 1 else None

    def save(self, folder: Path) -> None:
        draft = folder / f"{PROGRESS_FILE}.tmp"
        draft.write_text(json.dumps(asdict(self)), encoding="utf-8")
        for name in (*SIDE_FILES, draft.name):
            with (folder / name).open("r+b") as stream:
                os.fsync(stream.fileno())
        draft.replace(folder / PROGRESS_FILE)


def write_hub(data: DataConfig, folder: Path) -> Written:
    saved = Progress.read(folder)
    reader = HubReader(data, saved.commit if saved else None)
    progress = saved or Progress(reader.commit)
    ends: deque[Position] = deque()  # of the documents that are read but not yet written
    saved_at = time.monotonic()

    def pieces(ends: deque[Position]) -> Iterator[Piece]:
        for position, text in reader.records(Position(*progress.position)):
            for piece in document(text):
                if piece.ends_document:
                    ends.append(position)
                yield piece

    def note_document(sizes: tuple[int, int]) -> None:
        nonlocal progress, saved_at
        # One assignment, so that Ctrl-C cannot part a position from its sizes.
        progress = Progress(progress.commit, ends.popleft(), sizes)
        if time.monotonic() - saved_at >= SAVE_SECONDS:
            progress.save(folder)
            saved_at = time.monotonic()

    settings = data
    if saved:
        log.info("Resuming in shard %d, after record %d.", saved.position[0] + 1, saved.position[1])
        for name, size in zip(SIDE_FILES, saved.sizes, strict=True):
            os.truncate(folder / name, size)
        if data.tokenizer != "bytes":
            settings = replace(data, tokenizer=str(folder / "tokenizer.json"), vocab_size=None)
    tokenizer = load_tokenizer(settings, lambda: pieces(deque()), folder)
    try:
        append_text(pieces(ends), tokenizer, data, folder, note_document)
    finally:
        if any(progress.sizes):
            progress.save(folder)
    if not is_well_split(folder, data):  # splitting again moves what the progress describes
        (folder / PROGRESS_FILE).unlink(missing_ok=True)
    return split_text(tokenizer, data, folder)
