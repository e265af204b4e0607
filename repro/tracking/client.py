"""Opens and closes wandb runs."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from repro.config.schema import WandbConfig
from repro.store.wandb_files import known_id, new_id, remember_id

# A line of the client's own log, which is the only place where it tells of a rejected upload.
REFUSAL = re.compile(r'"level":"ERROR.*(fatal error|failed to upload|"status":40[13]\b).*')


def start_run(
    out_dir: Path,
    config: WandbConfig,
    name: str,
    job_type: str,
    /,
    force: bool = False,
    **options: Any,
) -> Any:
    """Continues the run that this folder began, or starts one if wandb does not have it."""
    import wandb

    group = config.group or out_dir.name
    home = out_dir if job_type == "summary" else out_dir / "runs" / name

    def init(run_id: str, resume: Literal["must"] | None) -> Any:
        run = wandb.init(
            project=config.project, entity=config.entity, group=group, mode=config.mode,
            dir=out_dir, name=name, job_type=job_type, id=run_id, reinit="create_new",
            resume=resume,
            settings=wandb.Settings(
                console="off", silent=True, x_disable_stats=True, x_disable_meta=True,
                disable_git=True, finish_timeout=config.timeout_seconds, finish_timeout_raises=True,
            ),
            **options,
        )  # fmt: skip
        remember_id(home, config, group, run_id)
        return run

    run_id = known_id(home, config, group)
    if run_id and config.mode == "online":
        # "must" fails at once for a deleted run, where "allow" retries its id for 90 seconds.
        with suppress(wandb.errors.UsageError):
            return init(run_id, "must")
    elif run_id and not force:
        return init(run_id, None)
    return init(new_id(), None)


def finish_run(run: Any, exit_code: int = 0) -> None:
    """Raises unless everything arrived."""
    log = Path(run.settings.log_internal)
    run.finish(exit_code=exit_code)
    if refusal := REFUSAL.search(log.read_text(errors="replace")):
        raise ConnectionError(f"wandb rejected an upload: {refusal[0]}")
