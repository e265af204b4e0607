"""What a folder remembers about wandb: the ids of its runs there, and what has arrived."""

import uuid
from pathlib import Path

from repro.config.identity import digest
from repro.config.schema import WandbConfig
from repro.files.writing import read_json, write_json
from repro.store.records import Record

RECEIPT, RECEIPT_FORMAT = "wandb.json", 2
IDS, IDS_FORMAT = "wandb_ids.json", 1
DESTINATION = ("mode", "project", "entity", "group")


def read_receipt(folder: Path, config: WandbConfig) -> Record | None:
    """Returns the receipt if the run has arrived where `config` says. Format 1 has no `summary`."""
    receipt = read_json(folder / RECEIPT, RECEIPT_FORMAT) or {}
    return receipt if all(receipt.get(k) == getattr(config, k) for k in DESTINATION) else None


def write_receipt(folder: Path, config: WandbConfig, summary: Record) -> None:
    destination = {key: getattr(config, key) for key in DESTINATION}
    write_json(folder / RECEIPT, {"format": RECEIPT_FORMAT, **destination, "summary": summary})


def known_id(folder: Path, config: WandbConfig, group: str) -> str | None:
    if found := _stored(folder)["ids"].get(_place(config, group)):
        return found
    receipt = read_receipt(folder, config)
    # Format 1 derived the id from the names.
    return digest([group, folder.name]) if receipt and receipt["format"] == 1 else None


def new_id() -> str:
    """Draws a random id, since wandb appends to a known one and refuses that of a deleted run."""
    return uuid.uuid4().hex[:12]


def remember_id(folder: Path, config: WandbConfig, group: str, run_id: str) -> None:
    _update(folder, ids={**_stored(folder)["ids"], _place(config, group): run_id})


def was_rejected(folder: Path, run_id: str) -> bool:
    return run_id in _stored(folder)["rejected"]


def mark_rejected(folder: Path, run_id: str, rejected: bool) -> None:
    others = [other for other in _stored(folder)["rejected"] if other != run_id]
    _update(folder, rejected=[*others, run_id] if rejected else others)


def forget_wandb(folder: Path) -> None:
    """Removes the ids and the receipt of a run whose logs no longer continue those in wandb."""
    for name in (RECEIPT, IDS):
        (folder / name).unlink(missing_ok=True)


def _stored(folder: Path) -> Record:
    return read_json(folder / IDS, IDS_FORMAT) or {"format": IDS_FORMAT, "ids": {}, "rejected": []}


def _update(folder: Path, **fields: object) -> None:
    write_json(folder / IDS, _stored(folder) | fields)


def _place(config: WandbConfig, group: str) -> str:
    return f"{config.entity or ''}/{config.project}/{group}"
