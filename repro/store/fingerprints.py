"""What the user's code in a run was made of. See docs/formats.md."""

from repro.files.writing import read_json, write_json
from repro.store.records import Record
from repro.store.run_folder import RunFolder
from repro.store.upgrades.runs import stand_in_fingerprint

FINGERPRINT, FINGERPRINT_FORMAT = "fingerprint.json", 1


def write_fingerprint(folder: RunFolder, fingerprint: Record) -> None:
    write_json(folder.path / FINGERPRINT, {"format": FINGERPRINT_FORMAT, **fingerprint})


def read_fingerprint(folder: RunFolder) -> Record | None:
    return read_json(folder.path / FINGERPRINT, FINGERPRINT_FORMAT)


def known_of_model(folder: RunFolder) -> Record:
    """Returns the run's fingerprint, or else what its other files say about its model."""
    if "files" in (fingerprint := read_fingerprint(folder) or {}):
        return fingerprint
    header, torch = folder.header(), folder.result().provenance.get("torch")
    return stand_in_fingerprint(header.facts.size, header.init_loss, torch) if header else {}
