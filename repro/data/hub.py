"""Streams a Hub data set shard by shard, and waits out the Hub's outages."""

import logging
import os
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from repro.config.schema import DataConfig
from repro.data.records import record_text
from repro.errors import UserError

log = logging.getLogger(__name__)

HUB_TIMEOUT_SECONDS = 15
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


class Position(NamedTuple):
    shard: int = 0
    records: int = 0
    """How many of that shard's records have been read."""


class HubReader:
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
        """Each record's text, with the position after it."""
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        at, stream = start or Position(), None
        wait, waited = FIRST_WAIT_SECONDS, 0.0
        while stream is None or at.shard < stream.num_shards:
            try:
                from unittest import mock

                import datasets

                with mock.patch.multiple(datasets.config, create=True, **NO_RETRIES):
                    if stream is None:
                        stream = datasets.load_dataset(
                            self.name, self.data.subset, split=self.data.split,
                            revision=self.commit, streaming=True,
                        )  # fmt: skip
                    shard = stream.shard(stream.num_shards, at.shard)
                    for record in islice(shard, at.records, None):
                        at = Position(at.shard, at.records + 1)
                        where = f"{self.name}, shard {at.shard + 1}, record {at.records}"
                        yield at, record_text(record, self.data.column, where)
                        wait, waited = FIRST_WAIT_SECONDS, 0.0
                at = Position(at.shard + 1)
            except UserError:
                raise
            except Exception as error:
                if not _may_pass(error) or waited >= PATIENCE_SECONDS:
                    raise self._refusal(error) from error
                log.warning(
                    "The Hub failed in shard %d (%s). Trying again in %.0f s.",
                    at.shard + 1, _reason(error), wait,
                )  # fmt: skip
                time.sleep(wait)
                wait, waited = min(2 * wait, LONGEST_WAIT_SECONDS), waited + wait

    def _refusal(self, error: Exception) -> UserError:
        return UserError(
            f"Cannot stream the data set {self.name} ({_reason(error)}). Check the connection and "
            "data.path, data.subset and data.split, or use data=stdlib, data=packages or "
            "data=files, which need no network."
        )


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {first_line}"


def _may_pass(error: BaseException | None) -> bool:
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status is not None and status >= 400:
            return status in (408, 429) or status >= 500
        if NETWORK_ERRORS & {kind.__name__ for kind in type(error).__mro__}:
            return True
        error = error.__cause__ or error.__context__
    return False
