"""Tokenises the data into the cache. `repro train` does so by itself when needed."""

from pathlib import Path

from repro.cli.options import read_sweep
from repro.data.cache import cache_root, prepare_corpus
from repro.store.upgrades.token_caches import find_hub_cache


def main(arguments: list[str]) -> None:
    configs = read_sweep("prepare", __doc__, arguments)
    out_dirs = [Path(name) for name in {config.out_dir for config in configs}]
    for data, root in {(config.data, cache_root(config)): None for config in configs}:
        corpus = prepare_corpus(data, root, out_dirs, find_hub_cache)
        print(
            f"corpus {corpus.fingerprint}: {corpus.train_tokens:,} training and "
            f"{corpus.val_tokens:,} validation tokens, split by {corpus.split_by}\n"
            f"vocabulary {corpus.vocab_size:,}, unigram loss {corpus.unigram_loss:.3f}, "
            f"bigram loss {corpus.bigram_loss:.3f}\n"
            f"cached in {corpus.folder}"
        )
