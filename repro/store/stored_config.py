"""Reads a run's config back, for those who build its model again. The folder may be anyone's."""

import sys
from pathlib import Path

from repro.config.identity import changed_settings, user_targets
from repro.config.parse import parse_config
from repro.config.schema import Config
from repro.errors import UserError
from repro.store.records import Header
from repro.store.run_folder import CONFIG, HEADER, RunFolder
from repro.text import listed

FIX = "Restore it, or repeat the run's command with a new out_dir."


def read_config(folder: RunFolder, header: Header) -> Config:
    """Returns the config that the run trained with, or refuses config.yaml. Imports nothing."""
    path, values = folder.path / CONFIG, folder.config()
    # A cut before this key may have lost settings that the header lacks, such as the data's.
    if "out_dir" not in values:
        raise UserError(f"{path} is cut short. {FIX}")
    try:
        config = parse_config(values)
    except UserError as error:
        raise UserError(f"{path} is damaged: {error} {FIX}") from error
    if changed := changed_settings(config, header.settings):
        raise UserError(
            f"{path} was edited or cut short: it differs from {HEADER} in {listed(changed)}. {FIX}"
        )
    return config


def allow_code(config: Config, config_dir: str | Path | None, option: str) -> None:
    """Makes the code that a stored config names importable, if the user said where it is.

    `option` is how they say so.
    """
    if config_dir is None:
        if targets := user_targets(config):
            raise UserError(
                f"This run needs {listed(list(targets.values()))}, and repro runs no code only "
                f"because a run's folder names it. If you trust that code, pass {option} with the "
                "folder that holds it, or with any folder if it is installed."
            )
        return
    folder = Path(config_dir).expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"{option} {config_dir} is not a folder.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
