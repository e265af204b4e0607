import bz2
import csv
import errno
import gzip
import io
import json
import lzma
import os
import pickle
import socket
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from repro.config.schema import DataConfig
from repro.data.batches import training_batch, validation_windows
from repro.data.cache import prepare_corpus
from repro.data.corpus import baseline_losses
from repro.data.documents import document, read_file
from repro.errors import UserError
from repro.files import reading
from repro.files.tables import read_table

DOCS = [f'Café {i}; "quoted", with a comma.\n\n\tSecond line {i * i} 漢字' for i in range(200)]
FILES = DataConfig(source="files")


def as_csv(docs, delimiter=",", header=("id", "text")):
    text = io.StringIO()
    rows = [header, *((i, doc)[-len(header) :] for i, doc in enumerate(docs))]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def zipped(data):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("inner", data)
    return stream.getvalue()


FORMATS = {
    "txt": lambda docs: "\n".join(docs),
    "jsonl": lambda docs: "".join(json.dumps({"text": d}, ensure_ascii=False) + "\n" for d in docs),
    "json": lambda docs: json.dumps([{"text": d} for d in docs], ensure_ascii=False, indent=1),
    "csv": as_csv,
    "tsv": lambda docs: as_csv(docs, "\t"),
}
SAVED_AS = {
    "bom": ("", lambda text: text.encode("utf-8-sig")),
    "crlf": ("", lambda text: text.replace("\n", "\r\n").encode()),
    "utf-16": ("", lambda text: text.replace("\n", "\r\n").encode("utf-16")),
    "utf-16-be": ("", lambda text: f"\ufeff{text}".encode("utf-16-be")),
    "blank-lines": ("", lambda text: f"\n\n{text}\n\n\n".encode()),
    "gzip": (".gz", lambda text: gzip.compress(text.encode("utf-16"))),
    "unpacked-gzip": (".gz", str.encode),
    "unnamed-gzip": ("", lambda text: gzip.compress(text.encode())),
    "unpacked-zip": (".zip", str.encode),
    "bzip2": (".bz2", lambda text: bz2.compress(text.encode())),
    "xz": (".xz", lambda text: lzma.compress(text.encode())),
    "zstd": (".zst", lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True)),
    "zip": (".zip", lambda text: zipped(text.encode())),
}


@pytest.fixture
def prepare(tmp_path):
    def prepare(name, content=None, **settings):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return prepare_corpus(
            replace(FILES, path=str(tmp_path / name), **settings), tmp_path / ".c"
        )

    return prepare


def documents(tokens):
    return [doc.decode() for doc in tokens.tobytes().split(b"\xff") if doc]


def assert_holds(corpus, docs):
    assert sorted(documents(corpus.train) + documents(corpus.val)) == sorted(docs)


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("kind", FORMATS)
def test_saved_forms_give_the_clean_files_tokens(prepare, kind, form):
    suffix, encode = SAVED_AS[form]
    clean = prepare(f"clean.{kind}", FORMATS[kind](DOCS))
    saved = prepare(f"my [v2] text.{kind}{suffix}".upper(), encode(FORMATS[kind](DOCS)))
    assert saved.fingerprint == clean.fingerprint
    if kind == "txt":
        assert saved.train.tobytes() + saved.val.tobytes() == "\n".join(DOCS).encode() + b"\xff"
    else:
        assert_holds(saved, DOCS)


@pytest.mark.parametrize("start", ["BZh", "BZh9 is a header", "PK", "PK\5\6"])
def test_text_that_starts_like_an_archive_is_text(prepare, start):
    corpus = prepare("a.txt", text := start + " words" * 99)
    assert corpus.train.tobytes() + corpus.val.tobytes() == text.encode() + b"\xff"


LAYOUTS = {
    "a.csv": "My export\n;\n" + as_csv(DOCS, ";", ("ID", " Text ")),
    "b.csv": as_csv(DOCS, ";", ("text",)),
    "c.json": json.dumps({"version": 1, "data": [{"text": doc} for doc in DOCS]}),
    "d.json": json.dumps({"text": DOCS}),
    "e.json": json.dumps(DOCS),
    "f.json": FORMATS["jsonl"](DOCS),
    "g.json": "\n".join(json.dumps({"spans": [{"text": "no"}], "text": doc}) for doc in DOCS),
    "h.json": json.dumps([{"text": doc, "id": 2**64 - 1} for doc in DOCS]),
    "i.json": json.dumps({"users": [{"id": 1}], "messages": [{"text": doc} for doc in DOCS]}),
    "j.json": json.dumps({"about": {"text": "no"}, "v1.0": [{"text": doc} for doc in DOCS]}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(prepare, name):
    assert_holds(prepare(name, LAYOUTS[name]), DOCS)


def test_parquet_with_a_chosen_column(prepare, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"Body": [*DOCS, None]}), tmp_path / "a.PARQUET")
    assert_holds(prepare("a.PARQUET", column="body"), DOCS)
    with pytest.raises(UserError, match=r"a\.PARQUET has no column 'text', only: Body"):
        prepare("a.PARQUET")


TEXT = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff"), min_size=1
)


@given(
    st.lists(TEXT, min_size=1, max_size=5),
    st.sampled_from(["jsonl", "json", "csv", "tsv"]),
    st.sampled_from(list(SAVED_AS)),
)
def test_any_documents_survive_any_form(tmp_path_factory, docs, kind, form):
    docs = ["x", *docs]
    suffix, encode = SAVED_AS[form]
    path = tmp_path_factory.mktemp("docs") / f"a.{kind}{suffix}"
    path.write_bytes(encode(FORMATS[kind](docs)))
    assert [piece.text for piece in read_file(path, FILES)] == [
        d.strip() for d in docs if d.strip()
    ]


@given(st.text("ab \n", max_size=80), st.integers(2, 9))
def test_long_documents_are_cut_without_losing_a_character(text, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("repro.data.documents.PIECE_CHARACTERS", size)
        pieces = list(document(text))
    assert "".join(piece.text for piece in pieces) == text.strip()
    assert [piece.ends_document for piece in pieces] == [
        i == len(pieces) - 1 for i in range(len(pieces))
    ]


BROKEN = [
    ("a.txt", "é".encode("cp1252") * 99, "data.encoding=cp1252"),
    ("a.txt", b"\x89PNG\0\0\0\rIHDR", "zero bytes"),
    ("a.txt", "hi", "too small"),
    ("a.txt.gz", gzip.compress(b"word " * 999)[:-9], "whole"),
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3 is not valid JSON"),
    ("a.jsonl", '{"body": "a"}\n', "line 1 has no column 'text', only: body"),
    ("a.jsonl", '{"text": 3}\n', "expected text"),
    ("a.jsonl", '{"text": "\\ud800"}\n', "surrogate"),
    ("a.json", '[{"text": "a"}, {"text": ', "not valid JSON"),
    ("a.csv", "id,body\n1,a\n", "no column 'text'.*id, body"),
    ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: 3 cells"),
    ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2.*quotes"),
    ("a.csv", "text,id\na,1\nTotal\n", "line 3 has fewer cells"),
    ("a.parquet", "PAR1 and no more", "not a whole Parquet"),
    ("a.bin", np.arange(999, dtype="<u4").tobytes(), "16-bit"),
    ("a.txt", (np.arange(999, dtype="<u2") % 120).tobytes(), "not text"),
    ("a.txt.zst", pyarrow.compress(b"word " * 999, "zstd", asbytes=True)[:5] + b"x" * 99, "Cannot"),
    ("a.txt.gz", gzip.compress(b"word " * 999)[:12] + b"\xff" * 99, "Cannot read"),
    ("a.csv", "type,content\ntext,Hello\nimage,A cat\n", "no column 'text'.*type, content"),
    ("a.csv", ",type,content\n0,text,Hello\n1,image,A cat\n", "seems to be: , type, content"),
    ("a.csv", "content\nhello\ntext\nmore\n", "If line 3 is the header"),
    ("a.tsv", 'id\ttext\n1\t"Up\n2\tdown"\n', "line 2.*several rows.*data.quoted"),
    ("a.tsv", 'id\ttext\n1\t"Up," I said\n', "line 2.*data.quoted=false"),
    ("a.json", '{"test": [{"text": "a"}], "train": [{"text": "b"}]}', "test, train.*json_key"),
    ("a.json", "[" * 200_000, "nested more than 500 deep"),
    ("a.jsonl", "[" * 200_000, "line 1 is nested too deeply"),
    ("a.jsonl", '{"messages": [{"speaker": "a"}]}', "a role and a content"),
    ("nothing*.txt", None, "matches no text file"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[case[2] for case in BROKEN])
def test_broken_files_get_a_message_with_the_file_and_the_cause(prepare, name, content, cause):
    with pytest.raises(UserError, match=cause) as error:
        prepare(name, content)
    assert name in str(error.value)


def test_options_settle_what_is_ambiguous(tmp_path):
    def read(name, content, **settings):
        (tmp_path / name).write_text(content)
        return [p.text for p in read_file(tmp_path / name, replace(FILES, **settings))]

    table = 'id\ttext\n1\t"Up\n2\tdown"\n'
    assert read("a.tsv", table, quoted=False) == ['"Up', 'down"']
    assert read("a.tsv", table, quoted=True) == ["Up\n2\tdown"]
    assert read("a.tsv", table + '3\t"only\nquoted"\n') == ["Up\n2\tdown", "only\nquoted"]
    lists = '{"test": [{"text": "a"}], "train": [{"text": "b"}, "c"], "about": {"text": "d"}}'
    assert read("a.json", lists, json_key="train") == ["b", "c"]
    with pytest.raises(UserError, match=r"no list of records under data\.json_key=about"):
        read("a.json", lists, json_key="about")


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize(
    "chat",
    [
        {"messages": [{"role": "user", "content": "Why?"}, {"role": "bot", "content": "So."}]},
        {"conversations": [{"from": "user", "value": "Why?"}, {"from": "bot", "value": "So."}]},
        {
            "messages": [
                {"role": "user", "content": [{"type": "image"}, {"text": "Why?"}]},
                {"role": "bot", "content": [{"text": "So."}]},
            ]
        },
    ],
)
def test_a_chat_is_one_document(tmp_path, kind, chat):
    path = tmp_path / f"a.{kind}"
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([chat] * 2), path)
    else:
        path.write_text(f"{json.dumps(chat)}\n" * 2)
    assert [piece.text for piece in read_file(path, FILES)] == ["user: Why?\nbot: So."] * 2


@pytest.mark.parametrize("kind", FORMATS)
def test_a_record_or_a_gap_past_the_limit_is_refused(prepare, monkeypatch, kind):
    monkeypatch.setattr(reading, "MAX_RECORD_CHARACTERS", 100_000)
    with pytest.raises(UserError, match="more than 100,000 characters"):
        prepare(f"a.{kind}", FORMATS[kind](["a" + " \n" * 150_000 + "b"]))


def test_a_table_past_its_limit_of_rows_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("lr,Note\n1,a\n\n2,b\n")
    arguments = (tmp_path / "a.csv", {"lr": "lr"}, ["lr"], None, "", "")
    rows = read_table(*arguments, keep_others=True, max_rows=2)
    assert [row.others for row in rows] == [{"Note": "a"}, {"Note": "b"}]
    with pytest.raises(UserError, match="more than 1 rows"):
        list(read_table(*arguments, max_rows=1))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_an_unmarked_encoding_is_refused_until_it_is_named(prepare, encoding):
    text = "Déjà vu. " * 99
    with pytest.raises(UserError, match=r"data\.encoding="):
        prepare("a.txt", text.encode(encoding))
    assert prepare("a.txt", encoding=encoding).fingerprint == prepare("b.txt", text).fingerprint


def test_folders_and_globs_skip_litter_and_need_no_network(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    folder = tmp_path / "my [texts]"
    folder.mkdir()
    for index, doc in enumerate(DOCS):
        (folder / f"{index}.{'TXT' if index % 2 else 'txt'}").write_text(doc)
    (folder / "._0.txt").write_bytes(b"\0\5")
    (folder / "photo.png").write_bytes(b"\0\5")
    assert_holds(prepare("my [texts]"), DOCS)
    assert_holds(prepare("my [texts]/*.txt"), DOCS)


def test_duplicates_stay_on_one_side_of_the_split(prepare):
    corpus = prepare("a.jsonl", FORMATS["jsonl"](DOCS * 2))
    assert corpus.split_by == "document"
    assert set(Counter(documents(corpus.val)).values()) == {2}


def test_one_large_file_gives_its_last_twentieth_to_validation(prepare):
    corpus = prepare("a.txt", "some words\n" * 40_000)
    assert (corpus.train_tokens, corpus.val_tokens, corpus.split_by) == (
        418_000,
        22_000,
        "position",
    )


def test_the_cache_is_reused_until_a_file_changes_or_it_is_damaged(prepare, tmp_path):
    first = prepare("a.txt", "abc " * 99)
    built, times = (first.folder / "meta.json").stat().st_mtime_ns, (tmp_path / "a.txt").stat()
    assert (prepare("a.txt").folder / "meta.json").stat().st_mtime_ns == built
    (first.folder / "train.bin").write_bytes(b"a")
    assert len(prepare("a.txt").train) == first.train_tokens
    (tmp_path / "a.txt").write_text("abd " * 99)
    os.utime(tmp_path / "a.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert prepare("a.txt").fingerprint != first.fingerprint


def test_a_passing_error_does_not_delete_the_cache(prepare, monkeypatch):
    def stale(*arguments, **options):
        raise OSError(errno.ESTALE, "Stale file handle")

    first = prepare("a.txt", "abc " * 99)
    monkeypatch.setattr(Path, "read_text", stale)
    with pytest.raises(UserError, match="Stale file handle"):
        prepare("a.txt")
    assert (first.folder / "meta.json").exists()


def test_concurrent_callers_get_one_whole_corpus(prepare, tmp_path):
    (tmp_path / "a.jsonl").write_text(FORMATS["jsonl"](DOCS * 20))
    with ThreadPoolExecutor(4) as pool:
        (corpus,) = set(pool.map(prepare, ["a.jsonl"] * 4))
    assert_holds(corpus, DOCS * 20)
    assert len(pickle.dumps(corpus)) < 1000


def test_nanogpt_token_files_keep_their_split(prepare, tmp_path):
    tokens = np.random.default_rng(0).integers(50_257, size=900).astype("<u2")
    tokens[:800].tofile(tmp_path / "train.bin")
    tokens[800:].tofile(tmp_path / "val.bin")
    corpus = prepare("*.bin", vocab_size=50_257)
    assert (corpus.vocab_size, corpus.val_tokens) == (50_257, 100)
    assert np.array_equal(np.concatenate([corpus.train, corpus.val]), tokens)
    with pytest.raises(UserError, match=r"beyond data\.vocab_size=300"):
        prepare("*.bin", vocab_size=300)


def test_a_trained_bpe_decodes_to_the_text_and_can_be_reused_as_a_file(prepare):
    text = "\n".join([*DOCS, "<|endoftext|> is only text here"])
    corpus = prepare("a.txt", text, tokenizer="bpe", vocab_size=300)
    saved = str(corpus.folder / "tokenizer.json")
    assert Tokenizer.from_file(saved).decode([*corpus.train, *corpus.val]) == text
    assert corpus.vocab_size == 300
    assert prepare("a.txt", tokenizer=saved).fingerprint == corpus.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai-community/gpt2"])
def test_hub_tokenizers_match_transformers_across_the_cuts_in_a_long_document(prepare, name):
    from transformers import AutoTokenizer

    text = " ".join(f"Sentence {i} isn't long,  is it?\n" for i in range(5000)).strip()
    corpus, theirs = prepare("a.txt", text, tokenizer=name), AutoTokenizer.from_pretrained(name)
    expected = [*theirs(text, add_special_tokens=False)["input_ids"], theirs.eos_token_id]
    assert [*corpus.train.tolist(), *corpus.val.tolist()] == expected


VOCABULARY = ["<unk>", "</s>", "<eos>", "<|endoftext|>", "<|im_end|>", "[EOS]", "[SEP]"]


def word_tokenizer(folder, special, settings):
    backend = Tokenizer(models.WordLevel({t: i for i, t in enumerate(VOCABULARY)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    backend.save(str(folder / "tokenizer.json"))
    for name, token in settings.items():
        (folder / f"{name}.json").write_text(json.dumps({"eos_token": token}))
    return str(folder)


@pytest.mark.parametrize(
    ("special", "settings", "end"),
    [
        (["<eos>"], {}, "<eos>"),
        (["[EOS]", "[SEP]"], {}, "[EOS]"),
        (["[SEP]"], {}, "[SEP]"),
        (VOCABULARY, {"tokenizer_config": "<|im_end|>"}, "<|im_end|>"),
        (
            VOCABULARY,
            {"tokenizer_config": None, "special_tokens_map": {"content": "<eos>"}},
            "<eos>",
        ),
    ],
)
def test_the_end_token_is_the_tokenizers_own(prepare, tmp_path, special, settings, end):
    corpus = prepare("a.txt", "word " * 99, tokenizer=word_tokenizer(tmp_path, special, settings))
    assert (VOCABULARY[corpus.val[-1]], corpus.vocab_size) == (end, len(VOCABULARY))
    assert prepare("a.txt", tokenizer=str(corpus.folder)).fingerprint == corpus.fingerprint


def test_a_choice_of_end_tokens_is_not_guessed(prepare, tmp_path):
    with pytest.raises(UserError, match=r"which of </s>, <eos> ends.*tokenizer_config\.json"):
        prepare("a.txt", "word " * 99, tokenizer=word_tokenizer(tmp_path, ["</s>", "<eos>"], {}))


def test_a_literal_end_token_is_text_under_t5(prepare):
    text = "Strike <s>this</s> out, and </s> that. " * 9
    corpus = prepare("a.txt", text, tokenizer="google-t5/t5-small")
    tokens = [*corpus.train.tolist(), *corpus.val.tolist()]
    assert tokens.count(1) == 1 and tokens[-1] == 1
    saved = corpus.folder / "tokenizer.json"
    assert Tokenizer.from_file(str(saved)).decode(tokens).count("/s>") == 18


def test_max_tokens_ends_the_reading(prepare):
    corpus = prepare("a.jsonl", FORMATS["jsonl"](DOCS), max_tokens=2000)
    assert 2000 <= corpus.train_tokens + corpus.val_tokens < 2100


@given(st.integers(1, 300), st.integers(0, 2**32 - 1))
def test_each_epoch_visits_every_window_once(windows, seed):
    tokens = np.arange(windows * 3 + 1)
    for epoch in (1, 2):
        batch = training_batch(tokens, seed, epoch, windows, 3)
        assert sorted(batch[:, 0]) == list(range(0, 3 * windows, 3))
        assert (batch == batch[:, :1] + np.arange(4)).all()


class Positions:
    """A corpus of any length, in which each token is its own position."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, positions):
        return positions


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ((1, 0, 1, 3), [0, 0, 0]),
        ((7, 3, 2, 20), [6, 1, 504]),
        ((1000, 0, 1, 4), [190, 601, 2946]),
        ((1000, 5, 683, 6), [907, 986, 8644]),
        ((4099, 4294967295, 3, 5000), [1159, 127, 25769731936]),
        ((8589934593, 7, 1099511627776, 4), [3552128411, 1586866369, 19809387933]),
    ],
)
def test_batches_take_the_windows_that_e6741d5_took(place, expected):
    windows, seed, step, batch_size = place
    taken = training_batch(Positions(2 * windows + 1), seed, step, batch_size, 2)[:, 0] // 2
    assert [taken[0], taken[-1], (taken * np.arange(batch_size)).sum()] == expected


def test_batches_depend_on_seed_and_step_and_validation_is_spread():
    tokens = np.arange(100_001)
    starts = [
        training_batch(tokens, *at, 8, 10)[:, 0].tolist() for at in [(0, 1), (0, 1), (1, 1), (0, 2)]
    ]
    assert starts[0] == starts[1]
    assert len({start for batch in starts for start in batch}) == 24
    assert validation_windows(tokens, 4, 10)[:, 0].tolist() == [12_500, 37_500, 62_500, 87_500]


def test_baselines_find_the_entropies_of_a_markov_chain():
    flips = np.random.default_rng(0).random(200_000) < 0.1
    tokens = np.cumsum(flips) % 2
    expected = (np.log(2), -0.1 * np.log(0.1) - 0.9 * np.log(0.9))
    assert baseline_losses(tokens[:150_000], tokens[150_000:], 2) == pytest.approx(
        expected, abs=0.01
    )
