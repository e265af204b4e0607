"""Gives each config of a sweep its corpus and its folder. Together they are a cell."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from repro.config.arguments import signature
from repro.config.identity import folder_name, program_key, settings
from repro.config.lengths import WARMUP_STEPS
from repro.config.schema import Config, DataConfig
from repro.config.user_code import load
from repro.data.cache import cache_root, prepare_corpus
from repro.data.corpus import Corpus
from repro.files.writing import children, ensure_writable, refuse_links_out
from repro.iterables import group
from repro.store.checkpoint import has_checkpoint, remove_checkpoints
from repro.store.fingerprints import read_fingerprint, write_fingerprint
from repro.store.records import Header, Record
from repro.store.run_folder import RunFolder
from repro.sweep.checks import check_corpus, check_model, resolve
from repro.sweep.costs import counts
from repro.sweep.machine import Machine
from repro.sweep.near_matches import explain_new_runs
from repro.sweep.revisions import Revision, Revisions

log = logging.getLogger(__name__)

OUT_DIR_FIX = "Choose another folder with out_dir=..."


@dataclass(frozen=True)
class Cell:
    """One run of a sweep. Its config has no `auto` left."""

    config: Config
    corpus: Corpus
    folder: RunFolder
    stack_width: int = 1
    """Of the stack that it was planned in, however many of that stack's runs have finished."""
    revision: Revision = field(default_factory=Revision)
    name: str = ""
    """What the terminal calls it. That depends on the whole sweep, so `execute` fills it in."""
    fallbacks: tuple[str, ...] = ()
    """A note for each crash that changed how it trains."""

    @property
    def settings(self) -> Record:
        return settings(self.config, self.corpus.fingerprint) | self.revision.settings

    @cached_property
    def program_key(self) -> str:
        return program_key(self.config, self.corpus.fingerprint)

    @property
    def out_dir(self) -> Path:
        return self.folder.path.parents[1]


def make_cells(configs: Sequence[Config], machine: Machine) -> list[Cell]:
    """Checks each config, and makes its cell.

    Tokenises what is not yet cached, and writes nothing else.
    """
    configs = [resolve(config, machine) for config in configs]
    for config in configs:
        # Before hours of tokenising. A user's model may need its real vocabulary.
        if config.arch.factory:
            load(config.arch.factory, "arch.factory")
        else:
            check_model(config, vocab_size=256, machine=machine)
    corpora: dict[DataConfig, Corpus] = {}
    for config in configs:
        if config.data not in corpora:
            out_dirs = [Path(name) for name in {other.out_dir for other in configs}]
            corpora[config.data] = prepare_corpus(config.data, cache_root(config), out_dirs)
        corpus = corpora[config.data]
        check_model(config, corpus.vocab_size, machine)
        check_corpus(config, corpus)
    # Only now have the models read all their files.
    cells, stored, revisions = [], {}, cache(Revisions)
    for config in configs:
        corpus, runs = corpora[config.data], Path(config.out_dir).expanduser().absolute() / "runs"
        plain = _without_default_arguments(config)
        # Version 1 hashed such arguments, and its folders keep their names.
        if (
            plain is config
            or not (runs / folder_name(settings(config, corpus.fingerprint))).exists()
        ):
            config = plain
        revision = revisions(runs).of(config, corpus)
        values = settings(config, corpus.fingerprint) | revision.settings
        path = runs / folder_name(values)
        stored[path] = values
        cells.append(Cell(config, corpus, RunFolder(path), revision=revision))
    explain_new_runs(stored)
    return cells


def check_links(out_dir: Path) -> None:
    """Refuses a sweep folder in which training or tracking would write through a link out of it."""
    written = [out_dir / name for name in ("runs", "report", "hydra", "wandb.log")]
    # Deeper in its own folder, and so behind its `latest-run`, wandb itself links to its cache.
    of_wandb = [
        path
        for path in (out_dir / "wandb", *children(out_dir / "wandb"))
        if not path.resolve().is_relative_to(out_dir.resolve())
    ]
    refuse_links_out(out_dir, *written, *of_wandb)


def register(cells: Sequence[Cell]) -> None:
    """Gives every cell its folder and header, so that a report can tell which runs are missing."""
    for out_dir in {cell.out_dir for cell in cells}:
        check_links(out_dir)
        ensure_writable(out_dir / "runs", OUT_DIR_FIX)
    for cell in cells:
        folder, fresh = cell.folder, header_of(cell)
        _repair_header(folder, fresh)
        stored = folder.header()
        if cell.revision.fingerprint and not read_fingerprint(folder):
            folder.path.mkdir(parents=True, exist_ok=True)
            if stored:  # its size may lack the matrices that a Block adds
                stored.facts["size"] = fresh.facts["size"]
                folder.write_header(stored)
            write_fingerprint(folder, cell.revision.fingerprint)
        if stored is None:
            folder.path.mkdir(parents=True, exist_ok=True)
            folder.write_config(cell.config.sections)
            folder.write_header(fresh)
        elif stored.lr_ties and fresh.lr_ties and fresh.lr_ties[0] not in stored.lr_ties:
            # Another sweep asked for the same values, so the run lies on its curve too.
            stored = replace(stored, lr_ties=stored.lr_ties + fresh.lr_ties)
            folder.write_header(stored)
        if stored and stored.in_search and not fresh.in_search:  # it is now part of a grid
            folder.write_header(replace(stored, in_search=False))
    _share_warmup_steps(cells)


def _share_warmup_steps(cells: Sequence[Cell]) -> None:
    """Names a warm-up in steps for all runs that have it, once it is so named for any of them.

    Otherwise a sweep that reuses runs written the other way would fall into two curves.
    """
    for same in group(cells, lambda cell: (cell.config.train.steps, cell.config.optim.warmup)):
        headers = {cell.folder: header for cell in same if (header := cell.folder.header())}
        given = {cell.config.optim.warmup_steps for cell in same}
        for steps in (given | {h.settings.get(WARMUP_STEPS) for h in headers.values()}) - {None}:
            for folder, header in headers.items():
                if WARMUP_STEPS not in header.settings:
                    header.settings[WARMUP_STEPS] = steps
                    folder.write_header(header)


def header_of(cell: Cell) -> Header:
    from repro.training.optimizer_check import check_optimizer

    config, corpus, data = cell.config, cell.corpus, cell.config.data
    model = counts(config, corpus.vocab_size)
    facts = {
        **model.parts.facts,
        **check_optimizer(config, corpus.vocab_size),
        "size": model.size,
        "head_dim": model.parts.head_dim,
        "seq_len": config.train.seq_len,
        "vocab_size": corpus.vocab_size,
        "unigram_loss": corpus.unigram_loss,
        "bigram_loss": corpus.bigram_loss,
        "data": ", ".join(Path(p).name for p in (data.path or data.source, data.tokenizer)),
    }
    if model.active_size is not None:
        facts["active_size"] = model.active_size
    ties = None if config.lr_ties is None else [config.lr_ties]
    return Header("trainer", cell.settings, facts, lr_ties=ties, in_search=config.run.in_search)


def _without_default_arguments(config: Config) -> Config:
    """Drops a built-in variant's arguments at their defaults, so `+norm.cap=null` is no new run."""
    from repro.model.build import variant_class

    if not str(config.norm["_target_"]).startswith("repro."):
        return config
    target: type = variant_class(config)
    known = signature(target)[0]
    norm = {k: v for k, v in config.norm.items() if k not in known or v != known[k].default}
    return config if norm == config.norm else replace(config, norm=norm)


def _repair_header(folder: RunFolder, fresh: Header) -> None:
    """Restores a lost run.json. Its initial loss comes from result.json, or from training again."""
    # The header is read last, because another command may be training this run.
    result, resumable = folder.result(), has_checkpoint(folder)
    if not (resumable or result.is_finished):
        return
    stored = folder.header()
    if stored and stored.init_loss is not None:
        return
    if result.init_loss is not None:
        folder.write_header(replace(stored or fresh, init_loss=result.init_loss))
        log.warning("%s had lost its run.json, which is now repaired.", folder.path.name)
    elif not (stored and result.is_finished):  # else even its initial loss was not finite
        remove_checkpoints(folder)
        folder.rewind({})
        log.warning("%s has lost its run.json and initial loss: it trains again.", folder.path.name)
