"""Decides where in wandb each run goes, and logs in there."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import wandb

from repro.config.schema import WandbConfig
from repro.errors import UserError
from repro.store.records import Record
from repro.store.run_folder import RunFolder, find_runs
from repro.store.wandb_files import Destination, read_destination, write_destination
from repro.tracking.launch import DEFAULT_PROJECT

NAMES = ("project", "entity", "group")
LOGIN_SECONDS = 10


class Router:
    """Finds the destinations of one sweep's runs, and of its report.

    Each name comes from the first of these that has it: the command, one of wandb's variables,
    where the folder was sent before, the default. A variable counts only if it has changed since
    the folder was sent. Otherwise one in a shell's profile would divert a sweep that overruled it.
    """

    def __init__(self, out_dir: Path) -> None:
        # These hold wandb's variables, and what `wandb init` and `wandb login` have saved.
        settings = wandb.setup().settings
        if settings.mode == "disabled":
            raise UserError("wandb is switched off in its settings. Run `wandb enabled`.")
        self.out_dir, self._server = out_dir, settings.base_url
        chosen = settings.project, settings.entity, settings.run_group
        self._variables = dict(zip(NAMES, chosen, strict=True))
        self._default_entity: str | None = None
        self._valid_projects: set[str] = set()
        homes = [out_dir, *(run.path for run in find_runs(out_dir))]
        # A sweep without a record of its own went where its runs did.
        self._of_sweep = next(filter(None, map(self._earlier, homes)), {})

    def log_in(self) -> None:
        try:
            self._default_entity = wandb.Api(timeout=LOGIN_SECONDS).default_entity
        except wandb.errors.Error as error:
            raise UserError(
                f"The login at {self._server} failed. Check the connection and `wandb login`. The "
                f"client says: {error}"
            ) from error

    def route(self, home: Path, config: WandbConfig) -> Destination:
        """Returns the destination of a run's folder or the sweep's, and records it there."""
        assert config.mode != "disabled"
        earlier = self._of_sweep | self._earlier(home)
        names = {key: getattr(config, key) or self._inherited(key, earlier) for key in NAMES}
        to = Destination(
            config.mode, names["project"] or DEFAULT_PROJECT, names["group"] or self.out_dir.name,
            names["entity"],
        )  # fmt: skip
        if to.project not in self._valid_projects:
            wandb.Settings(project=to.project)  # raises, so that no folder remembers a bad name
            self._valid_projects.add(to.project)
        server = earlier.get("server")
        if config.mode == "online":
            # The folder's server is not simply used, since it would be sent the user's API key.
            if server not in (None, self._server) and not os.environ.get("WANDB_BASE_URL"):
                raise UserError(
                    f"This sweep was sent to {server}, but wandb is set up for {self._server}. "
                    "Set WANDB_BASE_URL to the one that you mean."
                )
            server, entity = self._server, to.entity or self._default_entity
            is_default = entity == self._default_entity
            to = replace(to, server=server, entity=entity, is_default_entity=is_default)
        record = {key: getattr(to, key) for key in NAMES}
        write_destination(home, {**record, "server": server, "variables": self._variables})
        return to

    def _inherited(self, key: str, earlier: Record) -> str | None:
        variable = self._variables[key]
        if "variables" in earlier:
            is_new = variable != earlier["variables"].get(key)
        else:  # with no record of them, any name but the default was chosen in the command
            is_new = earlier.get(key) == DEFAULT_PROJECT
        return (is_new and variable) or earlier.get(key) or variable

    def _earlier(self, home: Path) -> Record:
        """Returns where a folder was sent before. Failing a record, its config says so."""
        found = read_destination(home)
        if not found and (run := RunFolder(home)).log_bytes():
            with suppress(UserError):
                asked = run.config().get("wandb")
                if isinstance(asked, dict) and asked.get("mode") in ("online", "offline"):
                    found = asked
        known = (*NAMES, "server", "variables")
        return {key: value for key, value in found.items() if value and key in known}
