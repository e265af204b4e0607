"""What every Runner knows of a run before it trains."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from repro.config.schema import Config
from repro.store.records import Header, Record
from repro.store.run_folder import RunFolder


@dataclass(frozen=True)
class PlannedRun(ABC):
    """One run of a sweep, for our trainer or for the user's command."""

    config: Config
    folder: RunFolder

    @property
    def out_dir(self) -> Path:
        return self.folder.path.parents[1]

    @property
    @abstractmethod
    def settings(self) -> Record:
        """Returns all that its folder's name is a hash of."""

    @abstractmethod
    def header(self) -> Header:
        """Returns the contents of its run.json, before training."""

    @abstractmethod
    def open_folder(self) -> None:
        """Makes its folder, unless that is there."""


def runs_folder(config: Config) -> Path:
    return Path(config.out_dir).expanduser().absolute() / "runs"
