"""Explains why runs that nearly match a folder's earlier ones are trained again."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from repro.config.identity import keys_with
from repro.config.schema import Role
from repro.files.writing import children
from repro.store.records import Record
from repro.store.run_folder import RunFolder
from repro.store.upgrades.runs import ALL_MATRICES_CHANGE

log = logging.getLogger(__name__)

# These can change while the command stays the same.
UNSEEN_CHANGES = {
    "train.precision": "train.precision was {old} and is now {new} (pass train.precision={old} to "
    "resume them)",
    "corpus": "the corpus was {old} and is now {new} (the data has changed; the default corpus is "
    "this Python's standard library; data.held_out=false ignores a Hub set's validation split)",
    "norm.source": "the source file of the variant has changed",
    "arch.source": "the source of the model has changed",
    "norm.revision": "something that shapes the variant has changed, such as a module it imports",
    "arch.revision": "something that shapes the model has changed, such as a file it reads",
    "arch.all_matrices": ALL_MATRICES_CHANGE,
    "optim.revision": "a file that the optimiser or the schedule imports or reads has changed",
    "optim.source": "the source of the optimiser has changed",
    "optim.schedule_source": "the source of the schedule has changed",
    "command.files": "a file that the command names or imports has changed",
    "command.size_files": "a file that the command names has changed",
    "recipe": "this version of repro trains differently (recipe {new}, not {old})",
}


def explain_new_runs(runs: Mapping[Path, Record]) -> None:
    """Says why runs that look like earlier ones start anew. Takes each folder's settings."""
    reasons: Counter[str] = Counter()
    for parent in {path.parent for path in runs}:
        present = set(children(parent))
        new = {path: s for path, s in runs.items() if path.parent == parent and path not in present}
        labels = {_label(path) for path in new}
        others = [RunFolder(path) for path in present - runs.keys() if _label(path) in labels]
        stored = [
            header.settings for other in sorted(others, key=str) if (header := other.header())
        ]
        earlier = {_deliberate(settings): settings for settings in stored}
        for settings in new.values():
            if old := earlier.get(_deliberate(settings)):
                reasons[_differences(old, settings)] += 1
    for reason, count in reasons.items():
        if reason:
            log.warning("%d run(s) start anew beside earlier ones, because %s.", count, reason)


def _label(path: Path) -> str:
    return path.name.rpartition("-")[0]


def _incidental() -> tuple[str, ...]:
    return (*UNSEEN_CHANGES, *keys_with(Role.OBSERVES))


def _deliberate(settings: Record) -> str:
    return repr(sorted(item for item in settings.items() if item[0] not in _incidental()))


def _differences(old: Record, new: Record) -> str:
    return ", and ".join(
        UNSEEN_CHANGES.get(key, key + " was {old} and is now {new}").format(
            old=old.get(key), new=new.get(key)
        )
        for key in _incidental()
        if old.get(key) != new.get(key)
    )
