"""What a folder remembers about wandb: where it was sent, its ids there, and what has arrived."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from repro.files.writing import json_safe, read_json, write_json
from repro.store.records import Record, Result
from repro.store.upgrades.wandb import PLACE, remove_old_files, upgrade_wandb

WANDB, WANDB_FORMAT = "wandb.json", 3
EMPTY: Record = {"destination": {}, "ids": {}, "rejected": [], "receipt": None}


@dataclass(frozen=True)
class Destination:
    """Where in wandb a run goes. Offline it has no server, and may have no entity."""

    mode: Literal["online", "offline"]
    project: str
    group: str
    entity: str | None = None
    server: str | None = None
    is_default_entity: bool = False
    """Whether wandb would choose this entity if none were named."""

    def __str__(self) -> str:
        return "/".join(filter(None, [self.entity, self.project])) + f", group {self.group}"


def read_destination(folder: Path) -> Record:
    """Returns where a run or a sweep was last sent, whether or not it arrived. Empty if never."""
    return dict(_read(folder)["destination"])


def write_destination(folder: Path, fields: Record) -> None:
    _update(folder, destination=fields)


def arrived_summary(folder: Path, to: Destination) -> Record | None:
    """Returns the summary with which the finished run has arrived there, if it has."""
    if (receipt := _read(folder)["receipt"]) is None:
        return None
    defaults = {"server": to.server, "entity": to.entity if to.is_default_entity else None}
    is_there = all((receipt[key] or defaults.get(key)) == getattr(to, key) for key in PLACE)
    return json_safe(receipt["summary"]) if is_there else None


def write_receipt(folder: Path, to: Destination, summary: Record) -> None:
    _update(folder, receipt={key: getattr(to, key) for key in PLACE} | {"summary": summary})


def known_id(folder: Path, to: Destination) -> str | None:
    """Returns the id that the run may have there. Only wandb can say whether it does."""
    ids = _read(folder)["ids"]
    # The id of an offline run has no server, and perhaps no entity.
    owners = (to.server, to.entity), (None, to.entity), (None, None)
    return next(filter(None, (ids.get(_place(*owner, to)) for owner in owners)), None)


def new_id() -> str:
    """Draws a random id, since wandb appends to a known one and refuses that of a deleted run."""
    return uuid.uuid4().hex[:12]


def remember_id(folder: Path, to: Destination, run_id: str) -> None:
    _update(folder, ids={**_read(folder)["ids"], _place(to.server, to.entity, to): run_id})


def was_rejected(folder: Path, run_id: str) -> bool:
    return run_id in _read(folder)["rejected"]


def mark_rejected(folder: Path, run_id: str, rejected: bool) -> None:
    others = [other for other in _read(folder)["rejected"] if other != run_id]
    _update(folder, rejected=[*others, run_id] if rejected else others)


def forget_wandb(folder: Path) -> None:
    """Keeps only the destination, so that the folder is sent again as a new wandb run."""
    _update(folder, ids={}, rejected=[], receipt=None)


def _read(folder: Path) -> Record:
    stored = read_json(folder / WANDB, WANDB_FORMAT)
    if stored is None or stored["format"] < WANDB_FORMAT:
        stored = upgrade_wandb(folder, stored, lambda: _result(folder))
    return {key: stored.get(key, default) for key, default in EMPTY.items()}


def _result(folder: Path) -> Result:
    from repro.store.run_folder import RunFolder  # it imports this module

    return RunFolder(folder).result()


def _update(folder: Path, **fields: Any) -> None:
    if (before := _read(folder)) != before | fields:
        write_json(folder / WANDB, {"format": WANDB_FORMAT, **before, **fields})
        remove_old_files(folder)


def _place(server: str | None, entity: str | None, to: Destination) -> str:
    path = f"{entity or ''}/{to.project}/{to.group}"
    return f"{server}/{path}" if server else path
