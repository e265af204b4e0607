"""Gives a user's code a new revision when something beside its hashed source has changed it.

The revision is one more of a run's settings, so it makes new runs on a curve of their own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from repro.config.identity import (
    ALL_MATRICES,
    DERIVED_KEYS,
    model_targets,
    optimizer_targets,
    settings,
    user_targets,
)
from repro.config.schema import Config, OptimConfig, RunConfig
from repro.config.user_code import file_digest, file_digests, source_files, used_files
from repro.custom.fingerprint import (
    changed_file,
    fingerprint,
    is_same_torch,
    what_changed,
)
from repro.custom.summary import summarise
from repro.data.corpus import Corpus
from repro.errors import UserError
from repro.hashing import digest
from repro.iterables import group
from repro.store.fingerprints import known_of_model, read_fingerprint
from repro.store.records import Header, Record
from repro.store.run_folder import RunFolder, find_runs
from repro.store.stored_config import read_config
from repro.store.upgrades.runs import missed_matrices, on_matrices
from repro.sweep.assembly import make_stack

MODEL_CODE = ("arch.factory", "arch.block", "arch.source", "norm._target_", "norm.source")
OPTIMIZER_CODE = ("optim.name", "optim.source", "optim.schedule", "optim.schedule_source")
# How far another stack or device moves an initial loss in nats, by whether precision is mixed.
INIT_LOSS_ROUNDING = {False: 1e-4, True: 5e-3}

Stored = tuple[RunFolder, Header]


@dataclass(frozen=True)
class Revision:
    """The state of the user's code. It is empty for a run with none."""

    settings: Record = field(default_factory=dict)
    fingerprint: Record = field(default_factory=dict)
    files: Mapping[Path, str] = field(default_factory=dict)
    """The digest of each file that the code imports or reads."""


class Revisions:
    """Finds the revisions of a sweep's code, among the runs that its folder holds."""

    def __init__(self, runs: Path) -> None:
        self.runs = runs
        self._labels: dict[str, str | None] = {}

    @cached_property
    def _stored(self) -> list[Stored]:
        return [(folder, header) for folder in find_runs(self.runs) if (header := folder.header())]

    def of(self, config: Config, corpus: Corpus) -> Revision:
        own: Record = {}
        known: Record = {}
        if model_targets(config):
            own |= self._of_model(config, corpus)
            known |= fingerprint(config, corpus.vocab_size)
        if targets := optimizer_targets(config):
            known["optimizer_files"] = file_digests(targets)
            own["optim.revision"] = self._of_optimizer(config, known["optimizer_files"])
        paths = [*used_files(model_targets(config)).values(), *used_files(targets).values()]
        labels = {key: label for key, label in own.items() if label}
        return Revision(labels, known, {path: file_digest(path) for path in paths})

    def _of_model(self, config: Config, corpus: Corpus) -> Record:
        values = settings(config, corpus.fingerprint)
        # Under the variant's name if it is the user's, so that it still pairs with a baseline.
        key = "norm.revision" if "norm.source" in values else "arch.revision"
        earlier, model = self._with_same(MODEL_CODE, values), _model(values)

        def rank(run: Stored) -> tuple[bool, ...]:
            """Puts first the run that says most about this very model."""
            folder, header = run
            is_other, is_finished = _model(header.settings) != model, folder.result().is_finished
            return is_other, not read_fingerprint(folder), not is_finished, header.init_loss is None

        def is_unchanged(folder: RunFolder, header: Header) -> bool:
            try:
                is_same = _model(header.settings) == model
                own = config if is_same else read_config(folder, header)  # such as another size
                return not model_change(folder, header, own, corpus)
            except UserError:
                return False

        if model not in self._labels:
            by_label = group(sorted(earlier, key=rank), lambda run: run[1].settings.get(key))
            runs = [same[0] for same in by_label]
            self._labels[model] = _label(key, runs, is_unchanged, config, model_targets(config))
        label, added = self._labels[model], summarise(config, corpus.vocab_size).added_size
        has_flawed_runs = any(
            ALL_MATRICES in header.settings
            or missed_matrices(header.settings, added, bool(read_fingerprint(folder)))
            for folder, header in earlier
            if header.settings.get(key) == label
            if on_matrices(header.settings) == on_matrices(values)
        )
        return {key: label, ALL_MATRICES: has_flawed_runs}

    def _of_optimizer(self, config: Config, files: Mapping[str, str]) -> str | None:
        def known(folder: RunFolder) -> Record:
            return dict((read_fingerprint(folder) or {}).get("optimizer_files", {}))

        def is_unchanged(folder: RunFolder, header: Header) -> bool:
            return not changed_file(known(folder), files)

        values, key = settings(config, ""), "optim.revision"
        code = digest([[values.get(name) for name in OPTIMIZER_CODE], files])
        if code not in self._labels:
            earlier = sorted(self._with_same(OPTIMIZER_CODE, values), key=lambda r: not known(r[0]))
            runs = [same[0] for same in group(earlier, lambda run: run[1].settings.get(key))]
            self._labels[code] = _label(key, runs, is_unchanged, config, optimizer_targets(config))
        return self._labels[code]

    def _with_same(self, keys: Sequence[str], values: Record) -> list[Stored]:
        return [r for r in self._stored if all(r[1].settings.get(k) == values.get(k) for k in keys)]


def _label(
    key: str,
    runs: Sequence[Stored],
    is_unchanged: Callable[[RunFolder, Header], bool],
    config: Config,
    targets: Sequence[str],
) -> str | None:
    """Returns the label of the first run whose code is unchanged, or else a new one.

    A new one comes from the files, so that sweeps in separate folders agree on it.
    """
    for folder, header in runs:
        if is_unchanged(folder, header):
            return header.settings.get(key)
    hashed = {
        path
        for name, target in user_targets(config).items()
        for path in source_files(target, with_imports=name != "norm.source")
    }
    others = sorted(file_digest(path) for path in {*used_files(targets).values()} - hashed)
    taken = {header.settings.get(key) for _, header in runs}
    labels = (digest([others, number]) if others or number else None for number in count())
    return next(label for label in labels if label not in taken)


def _model(values: Record) -> str:
    """Returns a key that is equal for runs that ask the same code for the same model."""
    shaping = ("model.", "arch.", "norm.", "train.seq_len", "corpus")
    left_out = {*DERIVED_KEYS} - {*MODEL_CODE, "corpus"}
    return digest({k: v for k, v in values.items() if k.startswith(shaping) and k not in left_out})


def model_change(folder: RunFolder, header: Header, config: Config, corpus: Corpus) -> str | None:
    """Names a difference between the model that `config` builds now and the run's, if any."""
    then, vocab_size = known_of_model(folder), header.facts.vocab_size or corpus.vocab_size
    if change := what_changed(config, vocab_size, then, for_training=True):
        return change
    if then.get("init_loss") is None or header.settings["corpus"] != corpus.fingerprint:
        return None
    is_seeded = not fingerprint(config, vocab_size)["initial"]["noise"]
    if not (is_seeded and is_same_torch(then)):
        return None
    again = replace(read_config(folder, header), optim=OptimConfig(), run=RunConfig("cpu", False))
    stack = make_stack([again], corpus)
    moved = abs(stack.evaluate()[0] - then["init_loss"])
    return "its initial loss" if moved > INIT_LOSS_ROUNDING[stack.precision.is_mixed] else None


_imported: set[tuple[Path, str]] = set()


def check_unedited(revision: Revision) -> None:
    """Refuses code that was built from files other than those that named its run."""
    for path, expected in revision.files.items() - _imported:
        if not path.is_file() or file_digest(path) != expected:
            raise UserError(f"{path} changed during the sweep. Restore it, or accept new runs.")
        if path.suffix == ".py":  # Python reads it only once
            _imported.add((path, expected))
