"""What a run's model was made of, if it has code of the user's. See docs/formats.md."""

from repro.files.writing import read_json, write_json
from repro.store.records import Record
from repro.store.run_folder import PROBES, RunFolder

FINGERPRINT, FINGERPRINT_FORMAT = "fingerprint.json", 1


def write_fingerprint(folder: RunFolder, fingerprint: Record) -> None:
    write_json(folder.path / FINGERPRINT, {"format": FINGERPRINT_FORMAT, **fingerprint})


def read_fingerprint(folder: RunFolder) -> Record | None:
    """Returns None for a run from before 0.3.0."""
    return read_json(folder.path / FINGERPRINT, FINGERPRINT_FORMAT)


def known_of_model(folder: RunFolder) -> Record:
    """Returns the run's fingerprint, or else what its other files say about its model."""
    if fingerprint := read_fingerprint(folder):
        return fingerprint
    header, probes = folder.header(), folder.read(PROBES)
    known = {"size": header and header.facts.get("size")}
    known |= {key: folder.result().provenance.get(key) for key in ("torch", "device")}
    if header and probes and probes[0]["step"] == 0:
        known |= {"first_probe": probes[0], "settings": header.settings}
    return known
