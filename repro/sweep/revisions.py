"""Gives a user's model a new revision when something beside its hashed source has changed it.

The revision is one more of a run's settings, so it makes new runs on a curve of their own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from repro.config.identity import (
    ALL_MATRICES,
    DERIVED_KEYS,
    REVISION_KEYS,
    digest,
    model_targets,
    settings,
    user_targets,
)
from repro.config.schema import Config
from repro.config.user_code import file_digest, source_files, used_files
from repro.data.corpus import Corpus
from repro.errors import UserError
from repro.iterables import group
from repro.store.fingerprints import known_of_model, read_fingerprint
from repro.store.records import Header, Record
from repro.store.run_folder import RunFolder, find_runs
from repro.store.stored_config import read_config
from repro.sweep.costs import counts

CODE_KEYS = ("arch.factory", "arch.block", "arch.source", "norm._target_", "norm.source")
# The settings that act on a block's matrices alone, with the values at which they do nothing.
ON_MATRICES = {
    "optim.name": "adamw", "optim.mup_base_width": None,
    "optim.vo_lr_factor": 1, "optim.mlp_lr_factor": 1,
}  # fmt: skip

Stored = tuple[RunFolder, Header]


@dataclass(frozen=True)
class Revision:
    """The state of the user's model. It is empty for ours."""

    settings: Record = field(default_factory=dict)
    fingerprint: Record | None = None
    files: Mapping[Path, str] = field(default_factory=dict)
    """The digest of each file that shapes the model."""


class Revisions:
    """Finds the revisions of a sweep's models, among the runs that its folder holds."""

    def __init__(self, runs: Path) -> None:
        self.runs = runs
        self._stored: list[Stored] | None = None
        self._labels: dict[str, str | None] = {}

    def of(self, config: Config, corpus: Corpus) -> Revision:
        if not model_targets(config):
            return Revision()
        from repro.model.fingerprint import fingerprint

        if self._stored is None:
            self._stored = [(f, header) for f in find_runs(self.runs) if (header := f.header())]
        values, now = settings(config, corpus.fingerprint), fingerprint(config, corpus.vocab_size)
        files = {path: file_digest(path) for path in used_files(model_targets(config)).values()}
        earlier = [
            (folder, header)
            for folder, header in self._stored
            if all(header.settings.get(key) == values.get(key) for key in CODE_KEYS)
        ]
        if (model := _model(values)) not in self._labels:
            self._labels[model] = _label(config, corpus, earlier, files)
        label = self._labels[model]
        # Under the variant's name if it is the user's, so that it still pairs with a baseline.
        own: Record = {REVISION_KEYS["norm.source" in values]: label} if label else {}
        if any(
            _stored_label(header) == label
            and _on_matrices(header.settings) == _on_matrices(values)
            and (ALL_MATRICES in header.settings or missed_matrices(folder, config, corpus))
            for folder, header in earlier
        ):
            own[ALL_MATRICES] = True
        return Revision(own, now, files)


def missed_matrices(folder: RunFolder, config: Config, corpus: Corpus) -> bool:
    """Tells whether a run of this config trained a Block's own matrices wrongly.

    Before 0.3.0, muParam, update rules and LR factors left them out.
    """
    matters = _on_matrices(settings(config, "")) != ON_MATRICES
    return bool(
        matters and counts(config, corpus.vocab_size).added_size and not read_fingerprint(folder)
    )


def _on_matrices(values: Record) -> Record:
    return {key: values.get(key, idle) for key, idle in ON_MATRICES.items()}


def _model(values: Record) -> str:
    """Returns a key that is equal for runs that ask the same code for the same model."""
    shaping = ("model.", "arch.", "norm.", "train.seq_len", "corpus")
    left_out = {*DERIVED_KEYS} - {*CODE_KEYS, "corpus"}
    return digest({k: v for k, v in values.items() if k.startswith(shaping) and k not in left_out})


def _stored_label(header: Header) -> str | None:
    return next(filter(None, map(header.settings.get, REVISION_KEYS)), None)


def _label(
    config: Config, corpus: Corpus, earlier: list[Stored], files: Mapping[Path, str]
) -> str | None:
    """Returns the label of the earlier runs whose model the code still builds, or else a new one.

    A new one comes from the files, so that sweeps in separate folders agree on it.
    """
    model = _model(settings(config, corpus.fingerprint))

    def rank(run: Stored) -> tuple[bool, ...]:
        folder, header = run
        is_other = _model(header.settings) != model
        return (
            is_other,
            not read_fingerprint(folder),
            not folder.result().is_finished,
            header.init_loss is None,
        )

    revisions = group(earlier, lambda run: _stored_label(run[1]))
    for folder, header in sorted((min(runs, key=rank) for runs in revisions), key=rank):
        if _still_builds(folder, header, config, corpus):
            return _stored_label(header)
    hashed = {
        path
        for key, target in user_targets(config).items()
        for path in source_files(target, with_imports=key != "norm.source")
    }
    others = sorted(found for path, found in files.items() if path not in hashed)
    taken = {_stored_label(header) for _, header in earlier}
    labels = (digest([others, number]) if others or number else None for number in count())
    return next(label for label in labels if label not in taken)


def _still_builds(folder: RunFolder, header: Header, config: Config, corpus: Corpus) -> bool:
    from repro.model.fingerprint import what_changed

    try:
        if _model(header.settings) != _model(settings(config, corpus.fingerprint)):
            config = read_config(folder, header)  # such as another size
        return not what_changed(config, header.facts["vocab_size"], known_of_model(folder), corpus)
    except UserError:
        return False


_imported: set[tuple[Path, str]] = set()


def check_unedited(revision: Revision) -> None:
    """Refuses a model that was built from files other than those that named its run."""
    for path, expected in revision.files.items() - _imported:
        if not path.is_file() or file_digest(path) != expected:
            raise UserError(f"{path} changed during the sweep. Restore it, or accept new runs.")
        if path.suffix == ".py":  # Python reads it only once
            _imported.add((path, expected))
