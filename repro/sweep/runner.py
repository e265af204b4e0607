"""The one way to train: a Runner takes configs and leaves run folders."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from repro.config.schema import Config
from repro.store.sweep_record import Command
from repro.sweep.cells import Cell, make_cells
from repro.sweep.machine import Machine, this_machine
from repro.sweep.registration import register


class Runner(ABC):
    """Subclasses say where the runs train. Outcomes go to the folders, and are not raised."""

    def __init__(self, machine: Machine | None = None) -> None:
        self.machine = machine or this_machine()
        """The one that will train."""
        self.cells: list[Cell] = []
        """All that it was asked for."""
        self.trained: list[Cell] = []
        """Those that had not finished by then."""

    def plan(self, configs: Sequence[Config]) -> list[Cell]:
        """Checks the configs and finds their folders, but writes nothing to those."""
        return make_cells(configs, self.machine)

    def run(self, configs: Sequence[Config], command: Command | None = None) -> list[Cell]:
        """Trains the runs that have not finished. `command` goes into their sweep's record."""
        cells = self.plan(configs)
        self.run_cells(cells, command)
        return cells

    def run_cells(self, cells: Sequence[Cell], command: Command | None = None) -> None:
        register(cells, command)
        self.cells += cells
        self.trained += unfinished(cells)
        self.train(cells)

    @abstractmethod
    def train(self, cells: Sequence[Cell]) -> None:
        """Takes finished runs too, since they decide how the others are stacked."""


def unfinished(cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if not cell.folder.result().is_finished]


def unfinished_stacks(stacks: Sequence[Sequence[Cell]]) -> list[list[Cell]]:
    return [stack for stack in map(unfinished, stacks) if stack]
