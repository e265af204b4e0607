"""Which files make a corpus, and when a cached one stands for them."""

import hashlib
import json
import logging
import shutil
import site
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from repro.config.schema import DataConfig
from repro.data.cache import prepare_corpus
from repro.data.discovery import split_files
from repro.errors import UserError

HERE = DataConfig("files", ".")
LINES = [f"Line {i} of a corpus." for i in range(100)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "repro")


def put(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def documents(*sides):
    return sorted(doc.decode() for side in sides for doc in side.tobytes().split(b"\xff") if doc)


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("c.train", "c.dev", "c.test.gz"),
        ("train/0.txt unsupervised/0.txt", "Validation/0.txt", "test/0.txt"),
        ("train-00000-of-00001.parquet", "", "test-00000-of-00001.parquet"),
        ("a.jsonl", "eval_a.jsonl", "test_a.jsonl"),
        ("corpus.txt", "corpus_val2.txt", "corpus_test_set.txt"),
        ("test_corpus_train.bin", "test_corpus_val.bin", ""),
        ("contest.txt interval.txt test-driven-design.md dev/setup.md tests/a.md", "", ""),
        ("test/a.txt test/b.txt", "", ""),
        ("test_0.jsonl test_1.jsonl", "", ""),
    ],
)
def test_names_pick_sides(train, val, test):
    sides = [[Path("val", name) for name in side.split()] for side in (train, val, test)]
    assert list(split_files([path for side in sides for path in side], HERE)) == sides


def test_held_out_text_is_neither_trained_on_nor_learnt_by_bpe(caplog):
    put({"train.txt": "ab " * 99, "valid.txt": "xy " * 99, "test.txt": "qq " * 99})
    corpus = prepare_corpus(HERE, Path("cache"))
    assert (set(corpus.train), set(corpus.val)) == (set(b"ab \xff"), set(b"xy \xff"))
    assert "left out, such as test.txt" in caplog.text
    bpe = prepare_corpus(replace(HERE, tokenizer="bpe", vocab_size=300), Path("cache"))
    vocabulary = Tokenizer.from_file(str(bpe.folder / "tokenizer.json")).get_vocab()
    assert {"ab", "xy", "qq"} & set(vocabulary) == {"ab"}
    assert ord("q") in prepare_corpus(replace(HERE, held_out=False), Path("cache")).train
    Path("train.txt").unlink()
    with pytest.raises(UserError, match="only validation and test files"):
        prepare_corpus(HERE, Path("cache"))


@pytest.mark.parametrize("path", [".", "**/*.*"])
@pytest.mark.parametrize("out_dir", ["out", "."])
def test_what_repro_wrote_is_not_text(path, out_dir):
    put({"a.txt": "words " * 99, "notes/b.txt": "more " * 99})
    data = replace(HERE, path=path)
    first = prepare_corpus(data, Path("cache"), [Path(out_dir)])
    written = [
        f"{out_dir}/wandb/files/requirements.txt",
        f"{out_dir}/report/runs.csv",
        "earlier/runs/none-lr0.1-seed0-0123456789ab/metrics.jsonl",
        "earlier/hydra/log.txt",
        *(f"recorded/{name}" for name in ("run.json", "metrics.jsonl")),
        *(f"figs/{name}" for name in ("summary.json", "runs.csv", "index.html")),
        "other_cache/tokens/0123456789ab/train.bin",
    ]
    put(dict.fromkeys(written, "{}"))
    assert prepare_corpus(data, Path("cache"), [Path(out_dir)]) == first
    assert len(documents(first.train, first.val)) >= 2


@pytest.mark.parametrize("suffix", [".npy", ".arrow"])
def test_an_array_beside_text_is_left_out_unless_it_may_be_the_corpus(suffix):
    put({"a.txt": "words " * 99, f"labels{suffix}": "never opened"})
    assert set(prepare_corpus(HERE, Path("cache")).train) == set(b"words ")
    put({f"train{suffix}": "never opened"})
    with pytest.raises(UserError, match=rf"both train\{suffix} and a\.txt.*glob"):
        prepare_corpus(HERE, Path("cache"))


def test_folders_from_save_to_disk():
    from datasets import Dataset, DatasetDict

    sides = {"train": LINES[:80], "validation": LINES[80:90], "test": LINES[90:]}
    saved = DatasetDict({side: Dataset.from_dict({"text": lines}) for side, lines in sides.items()})
    saved.save_to_disk("saved", num_shards=dict.fromkeys(sides, 2))
    shutil.copy(next(Path("saved/test").glob("*.arrow")), "saved/train/cache-1.arrow")
    corpus = prepare_corpus(replace(HERE, path="saved"), Path("cache"))
    assert (documents(corpus.train), documents(corpus.val)) == (sorted(LINES[:80]), LINES[80:90])
    for data in (DataConfig("files", "saved/train"), DataConfig("hub", "saved")):
        corpus = prepare_corpus(data, Path("cache"))
        assert documents(corpus.train, corpus.val) == sorted(LINES[:80])


def test_packages_are_sampled_alike_wherever_they_are_installed(monkeypatch):
    modules = {f"{package}/m{i}.py": f"{package} = {i:99}" for package in "ab" for i in range(99)}
    others = {"repro/a.py": "ours", "a/tests/t.py": "test", "a/odd.py": b"x = '\xe9'"}
    corpora = []
    for root, files in (("one", modules | others), ("two", dict(reversed(modules.items())))):
        put({f"{root}/{name}": text for name, text in files.items()})
        monkeypatch.setattr(site, "getsitepackages", lambda root=root: [root])
        monkeypatch.setattr(site, "getusersitepackages", lambda: "none")
        corpora += [
            prepare_corpus(DataConfig("packages", max_tokens=n), Path("cache"))
            for n in (5000, None)
        ]
    part, whole = corpora[:2]
    assert [c.fingerprint for c in corpora[2:]] == [part.fingerprint, whole.fingerprint]
    assert 5000 <= part.train_tokens + part.val_tokens < 5200
    assert {doc[0] for doc in documents(part.train)} == {"a", "b"}
    assert documents(whole.train, whole.val) == sorted(modules.values())


def first_release_cache(files, tokenizer="bytes"):
    """Nine tokens a side, under the key and in the layout that repro 0.1.0 gave these files."""
    put(files)
    contents = hashlib.sha256()
    for path in [*sorted(files), *([tokenizer] if tokenizer != "bytes" else [])]:
        contents.update(hashlib.sha256(Path(path).read_bytes()).digest() + Path(path).name.encode())
    settings = {"source": "files", "path": "d", "split": "train", "column": "text"}
    settings |= dict.fromkeys(["subset", "revision", "encoding", "vocab_size", "max_tokens"])
    settings |= {"tokenizer": tokenizer, "val_fraction": 0.05}
    key = json.dumps([1, settings, contents.hexdigest()], sort_keys=True)
    folder = f"cache/tokens/{hashlib.sha256(key.encode()).hexdigest()[:12]}"
    meta = {"format": 1, "fingerprint": "old", "vocab_size": 256, "dtype": "uint8"}
    meta |= {"train_tokens": 9, "val_tokens": 9, "split_by": "file"}
    meta |= {"unigram_loss": 1.0, "bigram_loss": 1.0}
    put({f"{folder}/{name}": b"123456789" for name in ("train.bin", "val.bin")})
    put({f"{folder}/meta.json": json.dumps(meta)})
    if tokenizer != "bytes":
        shutil.copy(tokenizer, f"{folder}/tokenizer.json")
    return lambda: prepare_corpus(DataConfig("files", "d", tokenizer=tokenizer), Path("cache"))


TOKENS = np.arange(300, dtype="<u2").tobytes()
WIDE = np.array([20240801, 7, 300, *[0] * 253, *range(300)], "<u4").tobytes()


@pytest.mark.parametrize(
    ("files", "is_reused"),
    [
        ({"d/a.txt": "words " * 99, "d/b.json": json.dumps(LINES)}, True),
        ({"d/train.bin": TOKENS, "d/val.bin": TOKENS}, True),
        ({"d/train.bin": TOKENS, "d/val.bin": TOKENS, "d/test.bin": TOKENS}, False),
        ({"d/train.bin": TOKENS, "d/valid.bin": TOKENS}, False),
        ({"d/train.txt": "words " * 99, "d/val.txt": "words " * 99}, False),
        ({"d/a.bin": WIDE}, False),
    ],
)
def test_an_old_cache_is_reused_unless_it_holds_a_misreading(files, is_reused):
    prepare = first_release_cache(files)
    assert [prepare().fingerprint == "old" for _ in range(2)] == [is_reused] * 2


def test_an_old_cache_does_not_hide_an_ambiguous_file():
    prepare = first_release_cache({"d/a.csv": "type,content\ntext,Hello\n"})
    with pytest.raises(UserError, match="no column 'text'"):
        prepare()


@pytest.mark.parametrize(("text", "is_reused"), [("a s " * 99, True), ("a </s> " * 99, False)])
def test_an_old_cache_with_a_literal_end_token_is_replaced(text, is_reused, caplog):
    backend = Tokenizer(models.Unigram([(p, -1.0) for p in ["<unk>", "</s>", *"a</s>"]], 0))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.save("tokenizer.json")
    corpus = first_release_cache({"d/a.txt": text}, "tokenizer.json")()
    assert (corpus.fingerprint == "old") == is_reused == ("misread a literal" not in caplog.text)
