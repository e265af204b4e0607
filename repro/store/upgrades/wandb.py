"""Joins the three files in which releases before 0.4.0 kept what a folder knows about wandb."""

from collections.abc import Callable
from pathlib import Path

from repro.files.writing import read_json
from repro.hashing import digest
from repro.store.outcome import DEGRADED
from repro.store.records import Record, Result

IDS, DESTINATION = "wandb_ids.json", "wandb_destination.json"
PLACE = ("mode", "server", "entity", "project", "group")


def upgrade_wandb(folder: Path, receipt: Record | None, result: Callable[[], Result]) -> Record:
    """Returns today's record. `receipt` is wandb.json in format 1 or 2, if there is one."""
    known = read_json(folder / IDS, 1) or {}
    record = {"ids": known.get("ids", {}), "rejected": known.get("rejected", [])}
    if receipt:
        # Before 0.3.0 a receipt named no server, and left out the default entity and group.
        place = {key: receipt.get(key) for key in PLACE}
        place["group"] = place["group"] or folder.parents[1].name
        record["receipt"] = place | {"summary": _summary(receipt, result())}
        if receipt["format"] == 1:  # it derived the id from the names
            path = f"{place['entity'] or ''}/{place['project']}/{place['group']}"
            record["ids"].setdefault(path, digest([place["group"], folder.name]))
    sent_to = read_json(folder / DESTINATION, 1) or receipt or {}
    kept = ("server", "entity", "project", "group", "variables")
    return record | {"destination": {key: sent_to[key] for key in kept if key in sent_to}}


def _summary(receipt: Record, result: Result) -> Record:
    if "summary" in receipt:
        return {"at_risk": False, **receipt["summary"]}
    # Format 1 does not say which verdict was sent, but it was never `degraded`.
    if result.verdict is None:
        return {"status": "finished"}
    return {"verdict": None if result.has_verdict(DEGRADED) else result.verdict.name.value}


def remove_old_files(folder: Path) -> None:
    for name in (IDS, DESTINATION):
        (folder / name).unlink(missing_ok=True)
