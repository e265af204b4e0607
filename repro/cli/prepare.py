"""Tokenises the data into the cache. `repro train` does so by itself when needed."""

from repro.cli.options import read_sweep
from repro.data.cache import cache_root
from repro.sweep.corpora import corpus_of


def main(arguments: list[str]) -> None:
    configs = read_sweep("prepare", __doc__, arguments)
    for config in {(config.data, cache_root(config)): config for config in configs}.values():
        corpus = corpus_of(config, configs)
        print(
            f"corpus {corpus.fingerprint}: {corpus.train_tokens:,} training and "
            f"{corpus.val_tokens:,} validation tokens, split by {corpus.split_by}\n"
            f"vocabulary {corpus.vocab_size:,}, unigram loss {corpus.unigram_loss:.3f}, "
            f"bigram loss {corpus.bigram_loss:.3f}\n"
            f"cached in {corpus.folder}"
        )
