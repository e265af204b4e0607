"""What `repro cure` found for a run. docs/formats.md describes the files."""

from repro.files.writing import read_json, write_json
from repro.store.records import Record
from repro.store.run_folder import RunFolder

CURE_FORMAT = 1
KINDS = ("cure", "rescue")
TRIALS = "cures"
"""The folder, inside the run's, that its trials train in. No search for runs looks there."""


def write_cure_result(folder: RunFolder, result: Record) -> None:
    write_json(folder.path / f"{result['kind']}.json", {"format": CURE_FORMAT, **result})


def read_cure_results(folder: RunFolder) -> list[Record]:
    found = (read_json(folder.path / f"{kind}.json", CURE_FORMAT) for kind in KINDS)
    return [result for result in found if result]
