"""Tokenises a Hub data set shard by shard. It waits out outages, and resumes if it is stopped."""

import json
import logging
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from repro.config.schema import DataConfig
from repro.data.documents import Piece, document, document_of_lines, record_text
from repro.data.lines import are_lines, group_lines, sample_rows
from repro.data.tokenizer import HUB_TIMEOUT_SECONDS, load_tokenizer, whole_message
from repro.data.writing import (
    SIDE_FILES,
    Written,
    append_text,
    is_well_split,
    split_text,
    written_apart,
)
from repro.errors import UserError, first_line

log = logging.getLogger(__name__)

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS, PATIENCE_SECONDS = 1.0, 60.0, 1800.0
# By name, since the HTTP client differs between versions of huggingface_hub.
NETWORK_ERRORS = {"ConnectionError", "TimeoutError", "TransportError", "Timeout", "ProtocolError"}
# When `datasets` repeats a failed read, its gzip stream has lost bytes. We reopen the shard.
NO_RETRIES: dict[str, Any] = {
    "STREAMING_READ_MAX_RETRIES": 1,
    "STREAMING_READ_RETRY_INTERVAL": 0,
    "STREAMING_READ_SERVER_UNAVAILABLE_RETRY_INTERVAL": 0,
    "STREAMING_READ_RATE_LIMIT_RETRY_INTERVAL": 0,
    "STREAMING_OPEN_MAX_RETRIES": 1,
    "STREAMING_OPEN_RETRY_INTERVAL": 0,
}

VALIDATION_NAMES = ("validation", "valid", "val", "dev")
# C4's validation split alone would take as long to read as its training text.
ENOUGH_VALIDATION_TOKENS = 2**22

PROGRESS_FILE = "progress.json"
SAVE_SECONDS = 10.0


class Position(NamedTuple):
    shard: int = 0
    records: int = 0
    """How many of that shard's records have been read."""


class HubReader:
    """Reads one commit of a data set, and can start from any Position."""

    def __init__(
        self, data: DataConfig, commit: str | None = None, patience: float | None = None
    ) -> None:
        """Asks the Hub once: `datasets` would retry for minutes before saying that it is down."""
        self.data, self.name = data, os.path.expanduser(str(data.path))
        self.commit = commit or data.revision
        self.patience = PATIENCE_SECONDS if patience is None else patience
        self._streams: dict[str, Any] = {}
        if not os.path.isdir(self.name):
            import huggingface_hub

            try:
                self.commit = huggingface_hub.HfApi().dataset_info(
                    self.name, revision=self.commit, timeout=HUB_TIMEOUT_SECONDS
                ).sha  # fmt: skip
            except Exception as error:
                raise self._refusal(error) from error

    def has_lines(self) -> bool:
        """Tells from the first shard whether the rows are lines, and not documents."""
        first = takewhile(lambda record: record[0].shard == 0, self.records(self.data.split))
        sample = sample_rows(text for _, text in first)
        is_text_file = getattr(self._builder.config, "sample_by", None) == "line"
        return is_text_file or are_lines(sample, on_one_sign=True)

    def validation_split(self) -> str | None:
        """Returns the split that the data set offers for validating `data.split`, if any."""
        trained = self.data.split.partition("[")[0]
        if not self.data.held_out or "+" in self.data.split or "train" not in trained:
            return None
        names = [re.sub("train(ing)?", name, trained) for name in VALIDATION_NAMES]
        return next((name for name in names if name in self._builder.config.data_files), None)

    def pieces(
        self, split: str, has_lines: bool, start: Position | None = None
    ) -> Iterator[tuple[Position, Piece]]:
        """Yields a split's text. A piece that ends a document comes with the position after it."""
        records, at = self.records(split, start), start or Position()
        if not has_lines:
            yield from ((after, piece) for after, text in records for piece in document(text))
            return

        def lines(group: Iterator[tuple[Position, str]]) -> Iterator[str]:
            nonlocal at
            for at, text in group:
                if at.records:
                    yield text

        for group in group_lines(records, lambda record: record[1] if record[0].records else None):
            for piece in document_of_lines(lines(group)):
                yield at, piece

    def records(self, split: str, start: Position | None = None) -> Iterator[tuple[Position, str]]:
        """Yields each record's text, with the position after it. Some texts are empty."""
        import tenacity

        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        at = start or Position()
        rest = self._read(split, at)

        def reopen(attempt: Any) -> None:
            nonlocal rest
            log.warning(
                "The Hub failed in shard %d (%s). Trying again in %.0f s.",
                at.shard + 1, first_line(attempt.outcome.exception()), attempt.upcoming_sleep,
            )  # fmt: skip
            rest = self._read(split, at)

        patiently = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_exponential(FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS),
            stop=lambda attempt: attempt.idle_for >= self.patience,
            before_sleep=reopen,
            reraise=True,
        )
        try:
            import datasets

            for setting, value in NO_RETRIES.items():
                setattr(datasets.config, setting, value)
            while record := patiently(lambda: next(rest, None)):
                at = record[0]
                yield record
        except UserError:
            raise
        except Exception as error:
            raise self._refusal(error) from error

    @cached_property
    def _builder(self) -> Any:
        import datasets

        return datasets.load_dataset_builder(self.name, self.data.subset, revision=self.commit)

    def _read(self, split: str, start: Position) -> Iterator[tuple[Position, str]]:
        if split not in self._streams:
            self._streams[split] = self._builder.as_streaming_dataset(split)
        stream, done = self._streams[split], start.records
        for shard in range(start.shard, stream.num_shards):
            # Resharded by row group, or Parquet's reader would fetch the whole file ahead.
            records = islice(stream.shard(stream.num_shards, shard).reshard(), done, None)
            for number, record in enumerate(records, done + 1):
                where = f"{self.name}, shard {shard + 1}, record {number}"
                yield Position(shard, number), record_text(record, self.data.column, where)
            done = 0
            yield Position(shard + 1), ""  # so that a failure now does not reopen this shard

    def _refusal(self, error: Exception) -> UserError:
        return UserError(
            f"Cannot stream the data set {self.name}. {whole_message(error)}\nCheck the connection "
            "and data.path, data.subset and data.split, or use data=stdlib, data=packages or "
            "data=files, which need no network."
        )


def _may_pass(error: BaseException | None) -> bool:
    while isinstance(error, Exception):  # Ctrl-C may come during a network error
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status is not None and status >= 400:
            return status in (408, 429) or status >= 500
        if NETWORK_ERRORS & {kind.__name__ for kind in type(error).__mro__}:
            return True
        # After a refused connection, huggingface_hub 1.4 retries on a client that it has closed.
        if "client has been closed" in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False


@dataclass
class Progress:
    """How far the read had got at the end of a document. The token files may be longer."""

    commit: str | None
    position: tuple[int, int] = (0, 0)
    sizes: tuple[int, int] = (0, 0)
    has_lines: bool = False
    val_split: str | None = None
    """It is read first, so val.bin is whole."""
    format: int = 2

    @classmethod
    def read(cls, folder: Path) -> "Progress | None":
        try:
            saved = cls(**json.loads((folder / PROGRESS_FILE).read_bytes()))
            sides = zip(SIDE_FILES, saved.sizes, strict=True)
            is_whole = all((folder / name).stat().st_size >= size for name, size in sides)
        except (FileNotFoundError, ValueError, TypeError):
            return None
        return saved if is_whole and saved.format in (1, 2) else None

    def save(self, folder: Path) -> None:
        draft = folder / f"{PROGRESS_FILE}.tmp"
        draft.write_text(json.dumps(asdict(replace(self, format=2))), encoding="utf-8")
        for name in (*SIDE_FILES, draft.name):
            with (folder / name).open("r+b") as stream:
                os.fsync(stream.fileno())
        draft.replace(folder / PROGRESS_FILE)


def write_hub(data: DataConfig, folder: Path) -> Written:
    saved = Progress.read(folder)
    reader = HubReader(data, saved.commit if saved else None)
    progress = saved or Progress(
        reader.commit, has_lines=reader.has_lines(), val_split=reader.validation_split()
    )
    ends: deque[Position] = deque()  # of the documents that are read but not yet written
    saved_at = time.monotonic()

    def pieces(ends: deque[Position]) -> Iterator[Piece]:
        start = Position(*progress.position)
        for position, piece in reader.pieces(data.split, progress.has_lines, start):
            if piece.ends_document:
                ends.append(position)
            yield piece

    def note_document(sizes: tuple[int, int]) -> None:
        nonlocal progress, saved_at
        # One assignment, so that Ctrl-C cannot part a position from its sizes.
        progress = replace(progress, position=ends.popleft(), sizes=sizes)
        if time.monotonic() - saved_at >= SAVE_SECONDS:
            progress.save(folder)
            saved_at = time.monotonic()

    if saved:
        log.info("Resuming in shard %d, after record %d.", saved.position[0] + 1, saved.position[1])
        for name, size in zip(SIDE_FILES, saved.sizes, strict=True):
            os.truncate(folder / name, size)
    tokenizer = load_tokenizer(data, lambda: pieces(deque()), folder)
    if progress.val_split and not saved:
        log.info(
            "The data set's split %r validates. data.held_out=false takes data.val_fraction of %r "
            "instead.", progress.val_split, data.split,
        )  # fmt: skip
        val = (piece for _, piece in reader.pieces(progress.val_split, progress.has_lines))
        append_text(val, tokenizer, _for_validation(data), folder, only="val.bin")
    try:
        only = "train.bin" if progress.val_split else None
        append_text(pieces(ends), tokenizer, data, folder, note_document, only)
    finally:
        if any(progress.sizes):
            progress.save(folder)
    if progress.val_split:
        return written_apart(tokenizer, "the data set")
    if not is_well_split(folder, data):  # splitting again moves what the progress describes
        (folder / PROGRESS_FILE).unlink(missing_ok=True)
    return split_text(tokenizer, data, folder, keep_whole=progress.has_lines)


def _for_validation(data: DataConfig) -> DataConfig:
    if data.max_tokens is None:
        return data
    enough = max(ENOUGH_VALIDATION_TOKENS, round(data.val_fraction * data.max_tokens))
    return replace(data, max_tokens=min(data.max_tokens, enough))
