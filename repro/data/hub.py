"""Streams a Hub data set shard by shard, and waits out the Hub's outages."""

import logging
import os
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from repro.config.schema import DataConfig
from repro.data.documents import record_text
from repro.errors import UserError, first_line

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
