"""What the run folders of earlier releases lack, or hold in another form."""

import math
from pathlib import Path

from repro.config.identity import folder_name
from repro.store.records import Record, Result

ALL_MATRICES_CHANGE = "muParam, update rules and LR factors now reach a Block's own matrices"
# The settings that act on a block's matrices alone, with the values at which they do nothing.
ON_MATRICES = {
    "optim.name": "adamw", "optim.mup_base_width": None,
    "optim.vo_lr_factor": 1, "optim.mlp_lr_factor": 1,
}  # fmt: skip


def upgrade_header(stored: Record) -> Record:
    """Before 0.3.0 there was no `origin`, but only the trainer wrote these two settings."""
    is_trainers = {"recipe", "corpus"} <= {*stored["settings"]}
    return {"origin": "trainer" if is_trainers else "recorder", **stored}


def has_lost_probes(result: Result, probes: int, last_max_logit: float | None) -> bool:
    """A result of 0.1.0 holds no count of probes, but does hold the last one's largest logit."""
    if result.probes_done is not None:
        return probes < result.probes_done
    if result.max_attn_logit is not None:
        return not math.isclose(result.max_attn_logit, last_max_logit or math.nan, rel_tol=1e-6)
    return bool(result.evidence) and not probes


def hashed_default_arguments(runs: Path, settings: Record) -> bool:
    """Tells whether 0.1.0 stored this run under a hash with a variant's default arguments."""
    return (runs / folder_name(settings)).exists()


def is_before_0_4(config: Record) -> bool:
    """Tells by its config.yaml whether an earlier release began a run.

    A search then chose other LRs, and a trained model got the default z-loss and decay.
    """
    return "command" not in config


def stand_in_fingerprint(size: int | None, init_loss: float | None, torch: str | None) -> Record:
    """Before 0.3.0 a run had no fingerprint, so its size and initial loss stand for one."""
    return {"size": size, "init_loss": init_loss, "torch": torch, "files": {}}


def sizes_of(size: int, added_size: int) -> tuple[int, int]:
    """Before 0.3.0, a model's size left out the matrices that a Block adds."""
    return size, size - added_size


def missed_matrices(settings: Record, added_size: int, has_fingerprint: bool) -> bool:
    """Tells whether a run trained a Block's own matrices wrongly.

    Before 0.3.0, muParam, update rules and LR factors left them out.
    """
    return bool(added_size and not has_fingerprint and on_matrices(settings) != ON_MATRICES)


def on_matrices(settings: Record) -> Record:
    return {key: settings.get(key, idle) for key, idle in ON_MATRICES.items()}


def bookmarked_run(bookmark: Record | None, unbookmarked_name: str) -> str:
    """Returns the run that a Trainer's checkpoint belongs to.

    0.2.0 left no bookmark, and named the run by the callback's own arguments alone.
    """
    return str((bookmark or {}).get("run", unbookmarked_name))
