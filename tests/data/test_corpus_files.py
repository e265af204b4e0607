"""Which files make a corpus, and when a cached one stands for them."""

import json
import logging
import shutil
import site
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import run_repro
from tokenizers import Tokenizer

from repro.cli.main import run
from repro.config.lengths import TOKENS
from repro.config.parse import check_data
from repro.config.schema import DataConfig
from repro.data.cache import prepare_corpus
from repro.data.splits import split_files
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
        ("strength-training.md dev-setup.md unit-testing-guide.md", "", ""),
        ("the-train-journey.txt dev-diary.txt test-match.txt", "", ""),
        ("turing.txt turing-test.txt form-validation.txt val-kilmer.txt web.dev.txt", "", ""),
        ("model-training.md model-validation.md model-testing.md", "", ""),
        ("training.txt testing.txt cooking.txt dev.txt forms/validation.txt", "", ""),
        ("index.md modes/train.md modes/val.md testing/a.md test.md", "", ""),
        ("train.py eval.py model.py test_model.py test/a.py", "", ""),
        ("strength-training.jsonl dev-blogs.jsonl test-scores.csv", "", ""),
        ("train/test-match.md train/test.md README.md", "val/strength-training.md", "test/a.md"),
        ("training/a.txt", "validation/b.txt", "testing/c.txt"),
        ("train.txt dev-notes.txt README.md", "dev.txt", "test.txt"),
        ("a.txt b.txt", "val.txt", ""),
        ("train.en", "valid.en", "test.en"),
        ("owt_train.txt", "wiki_valid.txt", "ptb_test.txt"),
        ("owt_train.bin", "", "wiki_test.bin"),
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz", ""),
        ("train-00000-of-00001-9a8b7c6d.parquet a.csv", "", "test-00000-of-00001-f1e2d3c4.parquet"),
        ("pile/00.jsonl.zst pile/01.jsonl.zst", "val.jsonl.zst", "test.jsonl.zst"),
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


@pytest.mark.parametrize("val_path", ["d/held/b.txt", "d/held", "d/*/b.*", "d/../d/held"])
def test_val_path_alone_validates_and_never_trains(val_path):
    put({"d/a.txt": "trains", "d/held/b.txt": "validates", "d/val.txt": "no", "d/test.txt": "no"})
    data = DataConfig("files", "d", val_path=val_path)
    corpus = prepare_corpus(data, Path("cache"))
    assert (documents(corpus.train), documents(corpus.val)) == (["trains"], ["validates"])
    corpus = prepare_corpus(replace(data, held_out=False), Path("cache"))
    assert documents(corpus.train) == ["no", "no", "trains"]


def test_val_path_from_the_command_line_follows_its_files(capsys):
    put({"a.txt": "words " * 99, "my [v2] set.txt": "other", "a.bin": TOKENS, "empty.txt": ""})
    command = ["prepare", "data=files", "data.path=a.txt", "run.cache_dir=cache"]
    for text in ("other", "other words"):
        put({"my [v2] set.txt": text})
        assert run([*command, "data.val_path=my [v2] set.txt"]) == 0
        assert f"594 training and {len(text) + 1} validation" in capsys.readouterr().out
    for val_path, cause in [
        ("*.txt", "names every training file"),
        ("b.txt", "val_path=b.txt matches no"),
        ("empty.txt", "empty.txt is too small"),
        ("a.bin", "both text and .bin"),
    ]:
        with pytest.raises(UserError, match=cause):
            prepare_corpus(DataConfig("files", "a.txt", val_path=val_path), Path("cache"))
    with pytest.raises(UserError, match="goes with data=files"):
        check_data(DataConfig(val_path="a.txt"))


def test_rows_of_a_file_that_are_lines_stay_lines():
    articles = [f"= Title {i} = \n\n Text {i} . \n = = Part = = \n More ." for i in range(99)]
    rows = [row and f"{row}\n" for text in articles for row in f"\n {text} ".split("\n")]
    rows[3:5] = [rows[3] + rows[4]]  # one odd row decides nothing, in either file
    posts = ["= A post =", *LINES]
    put({"wiki.json": json.dumps(rows), "posts.json": json.dumps([f"{x}\n" for x in posts])})
    for name, expected in (("wiki.json", articles), ("posts.json", posts)):
        corpus = prepare_corpus(replace(HERE, path=name), Path("cache"))
        assert documents(corpus.train, corpus.val) == sorted(expected)


def test_a_bad_row_beyond_max_tokens_is_never_reached():
    put({"a.jsonl": "".join(f'"{line}"\n' for line in LINES) + '"cut sho'})
    corpus = prepare_corpus(replace(HERE, max_tokens=1000), Path("cache"))
    assert documents(corpus.train, corpus.val) == sorted(LINES[:49])  # 10 x 20 + 39 x 21 bytes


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
    assert (
        prepare_corpus(DataConfig("hub", "saved"), Path("cache")).fingerprint == corpus.fingerprint
    )
    for data in (DataConfig("files", "saved/train"), DataConfig("hub", "saved", held_out=False)):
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


@pytest.mark.slow
def test_a_bpe_is_trained_to_the_same_tokens_in_every_process():
    """A sweep whose cache is gone resumes only if they are. Rust seeds its hash maps at random."""
    put({"d/a.txt": Path(json.__file__).read_text() * 3})
    options = "data=files", "data.path=d", "data.tokenizer=bpe", "data.vocab_size=600"
    said = {run_repro("prepare", *options, f"run.cache_dir=cache{n}").stdout[:20] for n in range(3)}
    assert len(said) == 1 and said.pop().startswith("corpus ")
