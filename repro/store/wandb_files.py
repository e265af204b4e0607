"""What a folder remembers about wandb: where it was sent, its ids there, and what has arrived."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from repro.config.identity import digest
from repro.files.writing import read_json, write_json
from repro.store.records import Record

RECEIPT, RECEIPT_FORMAT = "wandb.json", 2
IDS, IDS_FORMAT = "wandb_ids.json", 1
DESTINATION, DESTINATION_FORMAT = "wandb_destination.json", 1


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


def read_destination(folder: Path) -> Record | None:
    """Returns where a run or a sweep was last sent, whether or not it arrived."""
    return read_json(folder / DESTINATION, DESTINATION_FORMAT) or _receipt(folder)


def write_destination(folder: Path, fields: Record) -> None:
    record = {"format": DESTINATION_FORMAT, **fields}
    if read_destination(folder) != record:
        write_json(folder / DESTINATION, record)


def read_receipt(folder: Path, to: Destination) -> Record | None:
    """Returns the receipt if the run has arrived at this destination. Format 1 has no `summary`."""
    if (receipt := _receipt(folder)) is None:
        return None
    # Releases before 0.3.0 named no server, and left out the default entity and group.
    found = (
        receipt.get("mode"),
        receipt.get("server", to.server),
        receipt.get("entity") or (to.entity if to.is_default_entity else None),
        receipt.get("project"),
        receipt.get("group") or folder.parents[1].name,
    )
    return receipt if found == (to.mode, to.server, to.entity, to.project, to.group) else None


def write_receipt(folder: Path, to: Destination, summary: Record) -> None:
    place = {key: getattr(to, key) for key in ("mode", "server", "entity", "project", "group")}
    write_json(folder / RECEIPT, {"format": RECEIPT_FORMAT, **place, "summary": summary})


def known_id(folder: Path, to: Destination) -> str | None:
    """Returns the id that the run may have there. Only wandb can say whether it does."""
    ids = _stored(folder)["ids"]
    # An id from an offline run, or from before 0.3.0, has no server and perhaps no entity.
    for owner in ((to.server, to.entity), (None, to.entity), (None, None)):
        if found := ids.get(_place(*owner, to)):
            return found
    # Format 1 derived the id from the names.
    is_first_format = (_receipt(folder) or {}).get("format") == 1
    return digest([to.group, folder.name]) if is_first_format else None


def new_id() -> str:
    """Draws a random id, since wandb appends to a known one and refuses that of a deleted run."""
    return uuid.uuid4().hex[:12]


def remember_id(folder: Path, to: Destination, run_id: str) -> None:
    _update(folder, ids={**_stored(folder)["ids"], _place(to.server, to.entity, to): run_id})


def was_rejected(folder: Path, run_id: str) -> bool:
    return run_id in _stored(folder)["rejected"]


def mark_rejected(folder: Path, run_id: str, rejected: bool) -> None:
    others = [other for other in _stored(folder)["rejected"] if other != run_id]
    _update(folder, rejected=[*others, run_id] if rejected else others)


def forget_wandb(folder: Path) -> None:
    """Removes the ids and the receipt of a run whose logs no longer continue those in wandb."""
    for name in (RECEIPT, IDS):
        (folder / name).unlink(missing_ok=True)


def _receipt(folder: Path) -> Record | None:
    return read_json(folder / RECEIPT, RECEIPT_FORMAT)


def _stored(folder: Path) -> Record:
    return read_json(folder / IDS, IDS_FORMAT) or {"format": IDS_FORMAT, "ids": {}, "rejected": []}


def _update(folder: Path, **fields: object) -> None:
    write_json(folder / IDS, _stored(folder) | fields)


def _place(server: str | None, entity: str | None, to: Destination) -> str:
    path = f"{entity or ''}/{to.project}/{to.group}"
    return f"{server}/{path}" if server else path
