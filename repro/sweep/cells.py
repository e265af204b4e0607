"""Gives each config of a sweep its corpus and its folder. Together they are a cell."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from repro.config.arguments import signature
from repro.config.identity import folder_name, program_key, settings
from repro.config.schema import Config, DataConfig
from repro.config.user_code import load
from repro.custom.optimizer_check import check_optimizer
from repro.custom.summary import summarise
from repro.data.corpus import Corpus
from repro.model.build import variant_class
from repro.store.records import Facts, Header, Record
from repro.store.run_folder import RunFolder
from repro.store.upgrades.runs import hashed_default_arguments
from repro.sweep.checks import check_corpus, check_decays, check_model, resolve
from repro.sweep.corpora import corpus_of
from repro.sweep.machine import Machine
from repro.sweep.near_matches import explain_new_runs
from repro.sweep.revisions import Revision, Revisions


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
    """What the terminal calls it. That depends on the whole sweep, so a Runner fills it in."""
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

    def header(self) -> Header:
        """Returns the contents of its run.json, before training."""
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
            corpora[config.data] = corpus_of(config, configs)
        corpus = corpora[config.data]
        check_model(config, corpus.vocab_size, machine)
        check_corpus(config, corpus)
    check_decays([(config, corpora[config.data].vocab_size) for config in configs])
    # Only now has the user's code read all its files.
    cells, stored, revisions = [], {}, cache(Revisions)
    for config in configs:
        corpus, runs = corpora[config.data], Path(config.out_dir).expanduser().absolute() / "runs"
        plain = _without_default_arguments(config)
        if plain is config or not hashed_default_arguments(
            runs, settings(config, corpus.fingerprint)
        ):
            config = plain
        revision = revisions(runs).of(config, corpus)
        values = settings(config, corpus.fingerprint) | revision.settings
        path = runs / folder_name(values)
        stored[path] = values
        cells.append(Cell(config, corpus, RunFolder(path), revision=revision))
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
