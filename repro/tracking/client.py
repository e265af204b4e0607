"""Opens and closes runs through wandb's client, and finds out whether they arrived."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from repro.config.schema import WandbConfig
from repro.store.records import Record
from repro.store.wandb_files import Destination, known_id, new_id, remember_id

OPEN_SECONDS = 20
# These describe one run, and would merge or refuse the many that a mirror opens.
ONE_RUN_VARIABLES = (
    "WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_RESUME", "WANDB_RESUME_FROM",
    "WANDB_FORK_FROM", "WANDB_LAUNCH", "WANDB_SERVICE",
)  # fmt: skip
# A line of the client's own log, which is the only place where it tells of a rejected upload.
REFUSAL = re.compile(
    r'^.*"level":"ERROR.*(fatal error|failed to (upload|log)|runfiles: |"status":40[13]\b).*$',
    re.MULTILINE,
)


@dataclass(frozen=True)
class AgentRun:
    """The run that `wandb agent` has made for this command, where its sweep reads the result."""

    run_id: str
    sweep_id: str
    parameters: Record
    place: dict[str, str]
    """The sweep's project and entity. It finds its runs nowhere else."""


def take_agent_run() -> AgentRun | None:
    """Takes the variables that describe one run out of the environment, before wandb reads it."""
    run_id, sweep_id, path, *_ = [os.environ.pop(name, None) for name in ONE_RUN_VARIABLES]
    if not (run_id and sweep_id):
        return None
    stored = yaml.safe_load(Path(path).read_bytes()) if path else {}
    values = {key: entry["value"] for key, entry in stored.items() if isinstance(entry, dict)}
    place = {key: os.environ.get(f"WANDB_{key.upper()}") for key in ("project", "entity")}
    return AgentRun(run_id, sweep_id, values, {key: name for key, name in place.items() if name})


@dataclass(frozen=True)
class Client:
    """Opens the wandb runs of one sweep folder."""

    out_dir: Path
    timeout_seconds: float = WandbConfig.timeout_seconds
    force: bool = False
    """Whether to disregard what has been sent before."""
    agent_run: AgentRun | None = None
    on_stop: Callable[[str], None] = print
    """Takes the name of a run whose Stop button was pressed."""

    def open(self, home: Path, to: Destination, name: str, job_type: str, config: Record) -> Any:
        """Continues the run that the folder `home` began, or starts one if wandb lacks it."""
        import wandb

        def init(run_id: str, resume: Literal["must"] | None = None) -> Any:
            settings = wandb.Settings(
                console="off", silent=True, disable_git=True, save_code=False, label_disable=True,
                x_disable_stats=True, x_disable_meta=True, x_save_requirements=False,
                init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT") or OPEN_SECONDS),
                finish_timeout=self.timeout_seconds, finish_timeout_raises=True,
                sweep_id=self.agent_run and self.agent_run.sweep_id,
                # By default, the Stop button of one run interrupts the whole process.
                stop_fn=lambda: self.on_stop(name),
            )  # fmt: skip
            # First, since the server may make the run and answer too late.
            remember_id(home, to, run_id)
            try:
                return wandb.init(
                    project=to.project, entity=to.entity, group=to.group, mode=to.mode, name=name,
                    dir=files_root(self.out_dir), job_type=job_type, id=run_id, resume=resume,
                    config=config | (self.agent_run.parameters if self.agent_run else {}),
                    reinit="create_new", settings=settings,
                )  # fmt: skip
            except wandb.errors.CommError:
                # After a time-out the client holds on to the id, and would refuse the next try.
                wandb.setup().assert_service().inform_finish(run_id)
                raise

        if self.agent_run:
            return init(self.agent_run.run_id)
        run_id = known_id(home, to)
        if run_id and to.mode == "online":
            # "must" fails at once for a deleted run, where "allow" retries until it times out.
            with suppress(wandb.errors.UsageError):
                return init(run_id, "must")
        elif run_id and not self.force:
            return init(run_id)
        return init(new_id())


def files_root(out_dir: Path) -> Path:
    """Returns the folder in which the client keeps its wandb/ folder."""
    return Path(os.environ.get("WANDB_DIR") or out_dir)


def finish_run(run: Any, exit_code: int = 0) -> None:
    """Raises unless everything arrived."""
    log = Path(run.settings.log_internal)
    run.finish(exit_code=exit_code)
    if refusal := REFUSAL.search(log.read_text(errors="replace")):
        entry = json.loads(refusal[0])
        said = (str(entry[key]) for key in ("msg", "status", "error") if key in entry)
        raise ConnectionError(f"wandb rejected an upload: {': '.join(said)}")
