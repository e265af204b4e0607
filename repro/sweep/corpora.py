"""Finds a run's corpus, the same way for `repro prepare` and for training. It needs no torch."""

from collections.abc import Sequence
from pathlib import Path

from repro.config.schema import Config
from repro.data.cache import cache_root, prepare_corpus
from repro.data.corpus import Corpus
from repro.store.upgrades.token_caches import find_hub_cache


def corpus_of(config: Config, sweep: Sequence[Config]) -> Corpus:
    out_dirs = [Path(name) for name in {other.out_dir for other in sweep}]
    return prepare_corpus(config.data, cache_root(config), out_dirs, find_hub_cache)
