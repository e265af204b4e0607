"""The one way to train: a Runner takes configs and leaves run folders."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from repro.config.schema import Config
from repro.store.sweep_record import Command
from repro.sweep.machine import Machine, this_machine
from repro.sweep.planned import PlannedRun
from repro.sweep.registration import register
from repro.text import counted

log = logging.getLogger(__name__)

C = TypeVar("C", bound=PlannedRun)


class Runner(ABC, Generic[C]):
    """Subclasses say where the runs train. Outcomes go to the folders, and are not raised."""

    is_whole_command = False
    """Whether its one run is all that the command trains, and so answers a `wandb agent`."""

    def __init__(self, machine: Machine | None = None) -> None:
        self.machine = machine or this_machine()
        """The one that will train."""
        self.cells: list[C] = []
        """All that it was asked for."""
        self.trained: list[C] = []
        """Those that had not finished by then."""

    @abstractmethod
    def plan(self, configs: Sequence[Config]) -> list[C]:
        """Checks the configs and finds their folders, but writes nothing to those."""

    def run(self, configs: Sequence[Config], command: Command | None = None) -> list[C]:
        """Trains the runs that have not finished. `command` goes into their sweep's record."""
        cells = self.plan(configs)
        self.run_cells(cells, command)
        return cells

    def run_cells(self, cells: Sequence[C], command: Command | None = None) -> None:
        register(cells, command)
        self.cells += cells
        self.trained += unfinished(cells)
        self.train(cells)

    @abstractmethod
    def train(self, cells: Sequence[C]) -> None:
        """Takes finished runs too, since they decide how the others are stacked."""


def announce(cells: Sequence[PlannedRun]) -> None:
    if not any(cell.config.run.in_search for cell in cells):  # a search announces its rounds
        finished = len(cells) - len(unfinished(cells))
        log.info("%s, %d already finished.", counted(len(cells), "run"), finished)


def unfinished(cells: Sequence[C]) -> list[C]:
    return [cell for cell in cells if not cell.folder.result().is_finished]


def unfinished_stacks(stacks: Sequence[Sequence[C]]) -> list[list[C]]:
    return [stack for stack in map(unfinished, stacks) if stack]
