"""Gives each run of a user's command its folder."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from repro.config.command import (
    AXES,
    NamedFiles,
    check_distinct,
    command_settings,
    filled,
)
from repro.config.identity import folder_name
from repro.config.schema import Config
from repro.errors import UserError
from repro.store.command_files import OUT
from repro.store.records import Facts, Header, Record
from repro.store.run_folder import RunFolder
from repro.sweep.machine import Machine
from repro.sweep.near_matches import explain_new_runs
from repro.sweep.planned import PlannedRun, runs_folder
from repro.text import parse_size


@dataclass(frozen=True)
class CommandCell(PlannedRun):
    values: Record
    files: Mapping[Path, str]
    """The digest of each file that the command names."""

    @property
    def settings(self) -> Record:
        return self.values

    @property
    def argv(self) -> list[str]:
        return filled(self.config, self.folder.path / OUT)

    def header(self) -> Header:
        config = self.config
        size, tokens, batch = (parse_size(str(config.args.get(axis))) for axis in AXES)
        facts = Facts(size, external=True, tokens=tokens, batch=batch)
        ties = None if config.lr_ties is None else [config.lr_ties]
        return Header("command", self.values, facts, None, ties, config.run.in_search)

    def open_folder(self) -> None:
        if self.folder.header() is None:
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self.folder.write_config(self.values)
            header = self.header()
            header.init_loss = self.folder.result().init_loss  # if only run.json was lost
            self.folder.write_header(header)

    def edited_file(self) -> Path | None:
        """Returns a file that is no longer as it was when it gave this run its name."""
        now = _merged(NamedFiles().of(self.config))
        return min((path for path, _ in now.items() ^ self.files.items()), default=None)


def _merged(files: Mapping[str, Mapping[Path, str]]) -> dict[Path, str]:
    return {path: digest for digests in files.values() for path, digest in digests.items()}


def make_command_cells(configs: Sequence[Config], machine: Machine) -> list[CommandCell]:
    """Checks the configs, and writes nothing."""
    if not all(config.command.argv for config in configs):
        raise UserError("Only some of these runs have a command. Sweep the two kinds apart.")
    check_distinct(configs)
    cells, named = [], NamedFiles()
    for config in configs:
        values = command_settings(config, files := named.of(config))
        folder = RunFolder(runs_folder(config) / folder_name(values))
        cells.append(cell := CommandCell(config, folder, values, _merged(files)))
        if not (machine.is_remote or shutil.which(cell.argv[0])):
            raise UserError(
                f"There is no program {cell.argv[0]!r} to run. No shell reads the command: give "
                "each argument as a word of its own, and set a variable with `env NAME=VALUE`."
            )
    explain_new_runs({cell.folder.path: cell.settings for cell in cells})
    return cells
