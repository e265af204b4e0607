"""Tokenises a Hub data set shard by shard. It waits out outages, and resumes if it is stopped."""

import json
import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from repro.config.schema import DataConfig
from repro.data.documents import Piece, document, record_text
from repro.data.tokenizer import HUB_TIMEOUT_SECONDS, load_tokenizer
from repro.data.writing import SIDE_FILES, Written, append_text, is_well_split, split_text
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

PROGRESS_FILE = "progress.json"
SAVE_SECONDS = 10.0


class Position(NamedTuple):
    shard: int = 0
    records: int = 0
    """How many of that shard's records have been read."""


class HubReader:
    """Reads one commit of a data set, and can start from any Position."""

    def __init__(self, data: DataConfig, commit: str | None = None) -> None:
        """Asks the Hub once: `datasets` would retry for minutes before saying that it is down."""
        self.data, self.name = data, os.path.expanduser(str(data.path))
        self.commit = commit or data.revision
        if not os.path.isdir(self.name):
            import huggingface_hub

            try:
                self.commit = huggingface_hub.HfApi().dataset_info(
                    self.name, revision=self.commit, timeout=HUB_TIMEOUT_SECONDS
                ).sha  # fmt: skip
            except Exception as error:
                raise self._refusal(error) from error

    def records(self, start: Position | None = None) -> Iterator[tuple[Position, str]]:
        """Yields each record's text, with the position after it. Some texts are empty."""
        import tenacity

        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        at = start or Position()
        rest = self._read(at)

        def reopen(attempt: Any) -> None:
            nonlocal rest
            log.warning(
                "The Hub failed in shard %d (%s). Trying again in %.0f s.",
                at.shard + 1, first_line(attempt.outcome.exception()), attempt.upcoming_sleep,
            )  # fmt: skip
            rest = self._read(at)

        patiently = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_exponential(FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS),
            stop=lambda attempt: attempt.idle_for >= PATIENCE_SECONDS,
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
    def _stream(self) -> Any:
        import datasets

        return datasets.load_dataset(
            self.name, self.data.subset, split=self.data.split, revision=self.commit, streaming=True
        )

    def _read(self, start: Position) -> Iterator[tuple[Position, str]]:
        count, done = self._stream.num_shards, start.records
        for shard in range(start.shard, count):
            records = islice(self._stream.shard(count, shard), done, None)
            for number, record in enumerate(records, done + 1):
                where = f"{self.name}, shard {shard + 1}, record {number}"
                yield Position(shard, number), record_text(record, self.data.column, where)
            done = 0
            yield Position(shard + 1), ""  # so that a failure now does not reopen this shard

    def _refusal(self, error: Exception) -> UserError:
        return UserError(
            f"Cannot stream the data set {self.name} ({first_line(error)}). Check the connection "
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
        error = error.__cause__ or error.__context__
    return False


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
