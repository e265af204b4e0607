"""Checks every cell of a sweep before any of them trains."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from repro.config.arguments import signature
from repro.config.identity import folder_name, program_key, settings
from repro.config.schema import Config, DataConfig
from repro.data.batches import window_count
from repro.data.cache import cache_root, prepare_corpus
from repro.data.corpus import Corpus
from repro.errors import UserError
from repro.store.files import ensure_writable
from repro.store.run_folder import RunFolder
from repro.sweep.costs import run_bytes
from repro.sweep.earlier import explain_new_runs, repair_header
from repro.sweep.machine import Machine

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

    @cached_property
    def program_key(self) -> str:
        return program_key(self.config, self.corpus.fingerprint)

    @property
    def out_dir(self) -> Path:
        return self.folder.path.parents[1]


def make_cells(configs: Sequence[Config], machine: Machine) -> list[Cell]:
    """One cell for each config. Tokenises what is not yet cached, and writes nothing else."""
    from repro.model.build import variant_factory

    configs = [_resolve(config, machine) for config in configs]
    for config in configs:
        _check_memory(config, vocab_size=256, machine=machine)
    for config in {repr((c.norm, c.model, c.train.seq_len)): c for c in configs}.values():
        variant_factory(config)()
    corpora: dict[DataConfig, Corpus] = {}
    cells, stored = [], {}
    for config in configs:
        if config.data not in corpora:
            out_dirs = [Path(name) for name in {other.out_dir for other in configs}]
            corpora[config.data] = prepare_corpus(config.data, cache_root(config), out_dirs)
        corpus = corpora[config.data]
        _check_memory(config, corpus.vocab_size, machine)
        _check_corpus(config, corpus)
        runs = Path(config.out_dir).expanduser().absolute() / "runs"
        plain = _without_default_arguments(config)
        # Version 1 hashed such arguments, and its folders keep their names.
        if (
            plain is config
            or not (runs / folder_name(settings(config, corpus.fingerprint))).exists()
        ):
            config = plain
        values = settings(config, corpus.fingerprint)
        path = runs / folder_name(values)
        stored[path] = values
        cells.append(Cell(config, corpus, RunFolder(path)))
    explain_new_runs(stored)
    return cells


def register(cells: Sequence[Cell]) -> None:
    for out_dir in {cell.out_dir for cell in cells}:
        ensure_writable(out_dir / "runs", OUT_DIR_FIX)
    for cell in cells:
        config, corpus, data = cell.config, cell.corpus, cell.config.data
        facts = {
            "size": config.model.size,
            "head_dim": config.model.head_dim,
            "seq_len": config.train.seq_len,
            "vocab_size": corpus.vocab_size,
            "unigram_loss": corpus.unigram_loss,
            "bigram_loss": corpus.bigram_loss,
            "data": ", ".join(Path(p).name for p in (data.path or data.source, data.tokenizer)),
        }
        header = {"settings": settings(config, corpus.fingerprint), "facts": facts}
        repair_header(cell.folder, header)
        cell.folder.register(dataclasses.asdict(config), header)


def _resolve(config: Config, machine: Machine) -> Config:
    run, train = config.run, config.train
    if run.device == "auto":
        run = replace(run, device="cuda" if machine.gpus else "cpu")
    if run.device == "cuda" and not machine.gpus:
        raise UserError("run.device=cuda, but PyTorch sees no GPU. Use run.device=cpu.")
    if train.precision == "bf16" and run.device == "cuda" and not machine.gpu_has_bf16:
        raise UserError(
            "train.precision=bf16, but a GPU here has no bf16. Add train.precision=fp32, or hide "
            "that GPU with CUDA_VISIBLE_DEVICES."
        )
    if run.compile and (lacking := machine.lacks_to_compile(run.device)):
        _warn_once(f"There is no {lacking}, so training runs eagerly, which is slower.")
        run = replace(run, compile=False)
    if train.precision == "auto":
        fast = machine.gpu_has_bf16 if run.device == "cuda" else machine.cpu_has_bf16
        train = replace(train, precision="bf16" if fast else "fp32")
    return replace(config, run=run, train=train)


def _without_default_arguments(config: Config) -> Config:
    """So that `+norm.cap=null` makes no new run. Editing a user's class does so anyway."""
    from repro.model.build import variant_class

    if not str(config.norm["_target_"]).startswith("repro."):
        return config
    target: type = variant_class(config)
    known = signature(target)[0]
    norm = {k: v for k, v in config.norm.items() if k not in known or v != known[k].default}
    return config if norm == config.norm else replace(config, norm=norm)


def _check_memory(config: Config, vocab_size: int, machine: Machine) -> None:
    available = machine.gpu_memory if config.run.device == "cuda" else machine.memory
    needed = run_bytes(config, vocab_size)
    if needed > available and not machine.is_remote:
        raise UserError(
            f"One run needs about {needed / 2**30:,.1f} GB, but the {config.run.device} has "
            f"{available / 2**30:,.1f} GB. Split the batch with train.accumulation, or lower "
            "train.batch_size, train.seq_len or the model's size."
        )


def _check_corpus(config: Config, corpus: Corpus) -> None:
    train, name = config.train, config.data.path or "The corpus"
    if window_count(corpus.train_tokens, train.seq_len) < train.batch_size:
        raise UserError(
            f"{name} is too small: {corpus.train_tokens:,} training tokens do not fill one batch "
            f"of {train.batch_size} x {train.seq_len}. Add text, or lower train.batch_size or "
            "train.seq_len."
        )
    if window_count(corpus.val_tokens, train.seq_len) < 1:
        raise UserError(
            f"{name} is too small: {corpus.val_tokens:,} validation tokens do not fill one "
            f"sequence of {train.seq_len}. Add text, or raise data.val_fraction."
        )
    if train.tokens > corpus.train_tokens:
        _warn_once(
            f"Runs will repeat data: {train.tokens:,} tokens are "
            f"{train.tokens / corpus.train_tokens:.1f} passes over the corpus."
        )


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
