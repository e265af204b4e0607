"""Gives each config of a sweep its corpus and its folder. Together they are a cell."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from repro.config.arguments import signature
from repro.config.identity import folder_name, program_key, settings, user_targets
from repro.config.schema import Config, DataConfig
from repro.config.user_code import check_as_imported, load
from repro.custom.optimizer_check import check_optimizer
from repro.custom.summary import summarise
from repro.data.corpus import Corpus
from repro.errors import UserError
from repro.model.build import variant_class
from repro.store.checkpoint import has_checkpoint, remove_checkpoints
from repro.store.fingerprints import read_fingerprint, write_fingerprint
from repro.store.records import Facts, Header, Record
from repro.store.run_folder import RunFolder
from repro.store.upgrades.runs import hashed_default_arguments
from repro.sweep.checks import check_corpus, check_decays, check_model, resolve
from repro.sweep.corpora import corpus_of
from repro.sweep.machine import Machine
from repro.sweep.near_matches import explain_new_runs
from repro.sweep.planned import PlannedRun, runs_folder
from repro.sweep.revisions import Revision, Revisions
from repro.sweep.warm_start import with_regularisers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cell(PlannedRun):
    """One run for our trainer. Its config has no `auto` left."""

    corpus: Corpus
    stack_width: int = 1
    """Of the stack that it was planned in, however many of that stack's runs have finished."""
    revision: Revision = field(default_factory=Revision)
    name: str = ""
    """What the terminal calls it, if it trains alone. Only then is its trouble told at once."""
    fallbacks: tuple[str, ...] = ()
    """A note for each crash that changed how it trains."""

    @property
    def settings(self) -> Record:
        return settings(self.config, self.corpus.fingerprint) | self.revision.settings

    @cached_property
    def program_key(self) -> str:
        return program_key(self.config, self.corpus.fingerprint)

    def header(self) -> Header:
        config, corpus, data = self.config, self.corpus, self.config.data
        model = summarise(config, corpus.vocab_size)
        facts = Facts(
            size=model.size,
            active_size=model.active_size,
            head_dim=model.behaviour.head_dim,
            seq_len=config.train.seq_len,
            vocab_size=corpus.vocab_size,
            attention_cap=model.behaviour.attention_cap,
            qk_normed=model.behaviour.qk_normed,
            external=True if config.arch.factory else None,
            data=", ".join(Path(p).name for p in (data.path or data.source, data.tokenizer)),
            unigram_loss=corpus.unigram_loss,
            bigram_loss=corpus.bigram_loss,
            optimizer=check_optimizer(config, corpus.vocab_size),
        )
        ties = None if config.lr_ties is None else [config.lr_ties]
        return Header("trainer", self.settings, facts, None, ties, config.run.in_search)

    def open_folder(self) -> None:
        folder, fresh = self.folder, self.header()
        _repair_header(folder, fresh)
        stored, known = folder.header(), read_fingerprint(folder) or {}
        folder.path.mkdir(parents=True, exist_ok=True)
        if stored is None:
            folder.write_config(self.config.sections)
            folder.write_header(fresh)
        if missing := {k: v for k, v in self.revision.fingerprint.items() if k not in known}:
            if stored and stored.facts.size != fresh.facts.size:  # its revision has vouched for it
                stored.facts = replace(stored.facts, size=fresh.facts.size)
                folder.write_header(stored)
            write_fingerprint(folder, known | missing)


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


def make_cells(configs: Sequence[Config], machine: Machine) -> list[Cell]:
    """Checks each config, and makes its cell.

    Tokenises what is not yet cached, and writes nothing else.
    """
    if any(config.command.argv for config in configs):
        raise UserError("This needs repro's own trainer, so it cannot take a command.")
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
            corpora[config.data] = corpus_of(config, configs)
        corpus = corpora[config.data]
        check_model(config, corpus.vocab_size, machine)
        check_corpus(config, corpus)
    check_decays([(config, corpora[config.data].vocab_size) for config in configs])
    # Only now has the user's code read all its files.
    cells, stored, revisions = [], {}, cache(Revisions)
    for config in configs:
        corpus, runs = corpora[config.data], runs_folder(config)
        config = with_regularisers(config, corpus, runs)
        check_as_imported([*user_targets(config).values()])
        plain = _without_default_arguments(config)
        if plain is config or not hashed_default_arguments(
            runs, settings(config, corpus.fingerprint)
        ):
            config = plain
        revision = revisions(runs).of(config, corpus)
        values = settings(config, corpus.fingerprint) | revision.settings
        path = runs / folder_name(values)
        stored[path] = values
        cells.append(Cell(config, RunFolder(path), corpus, revision=revision))
    explain_new_runs(stored)
    return cells


def _without_default_arguments(config: Config) -> Config:
    """Drops a built-in variant's arguments at their defaults, so `+norm.cap=null` is no new run."""
    if not str(config.norm["_target_"]).startswith("repro."):
        return config
    target: type = variant_class(config)
    known = signature(target)[0]
    norm = {k: v for k, v in config.norm.items() if k not in known or v != known[k].default}
    return config if norm == config.norm else replace(config, norm=norm)
