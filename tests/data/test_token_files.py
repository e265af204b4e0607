import gzip
import io
import struct

import numpy as np
import pytest

from repro.config.schema import DataConfig
from repro.data.cache import prepare_corpus
from repro.errors import UserError

TRAIN, VAL = np.split(np.random.default_rng(0).integers(3, 250, 3300), [3000])


def llmc(tokens, magic=(20240801, 7), dtype="<u4"):
    header = np.zeros(256, "<i4")
    header[:3] = *magic, len(tokens)
    return header.tobytes() + tokens.astype(dtype).tobytes()


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def idx(lengths, code, documents=True):
    """An index as Megatron writes it or, without its list of documents, as fairseq does."""
    n = len(lengths)
    counts = struct.pack("<QQ", n, n + 1) if documents else struct.pack("<Q", n)
    offsets = np.cumsum([0, *lengths[:-1]]) * (2 if code == 8 else 4)
    arrays = [np.array(lengths, "<i4"), offsets.astype("<i8"), np.arange((n + 1) * documents)]
    return b"MMIDIDX\0\0" + struct.pack("<QB", 1, code) + counts + b"".join(map(bytes, arrays))


def raw(dtype):
    return lambda tokens: tokens.astype(dtype).tobytes()


@pytest.fixture
def prepare(tmp_path):
    def prepare(files, path="", **settings):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        return prepare_corpus(
            DataConfig("files", str(tmp_path / path), **settings), tmp_path / "cache"
        )

    return prepare


LAYOUTS = {
    "nanogpt": (".bin", raw("<u2"), None),
    "llm.c 16": ("_000001.bin", lambda tokens: llmc(tokens, (20240520, 1), "<u2"), None),
    "llm.c 32": ("_000001.bin", llmc, None),
    "numpy": (".npy", npy, None),
    "numpy rows": (".npy.gz", lambda t: gzip.compress(npy(t.astype(">i4").reshape(-1, 10))), None),
    "bytes": (".bin", raw("u1"), "uint8"),
    "no header": (".npy", raw("<u4"), "uint32"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_tokens(prepare, layout):
    suffix, encode, dtype = LAYOUTS[layout]
    sides = {"train": TRAIN, "valid": VAL, "test": VAL + 1}
    files = {f"x_{side}{suffix}": encode(tokens) for side, tokens in sides.items()}
    corpus = prepare(files, token_dtype=dtype)
    assert (corpus.train.tolist(), corpus.val.tolist()) == (TRAIN.tolist(), VAL.tolist())
    assert (corpus.dtype, corpus.vocab_size) == ("uint16", 250)


def test_wide_tokens_stay_whole_and_max_tokens_bounds_training(prepare):
    corpus = prepare({"train.bin": llmc(TRAIN), "val.bin": llmc(VAL + 128_000)}, max_tokens=99)
    assert corpus.train.tolist() == TRAIN[:99].tolist()
    assert corpus.val.tolist() == (VAL + 128_000).tolist()


@pytest.mark.parametrize("vocabulary", [2, 65, 257, 1000, 32_000, 50_257, 65_536])
@pytest.mark.parametrize("count", [100, 1500, 40_000])
def test_true_16_bit_tokens_are_never_taken_for_another_width(prepare, vocabulary, count):
    rng = np.random.default_rng(0)
    for tokens in (rng.integers(vocabulary, size=count), rng.zipf(1.2, count) % vocabulary):
        corpus = prepare({"a.bin": raw("<u2")(tokens)})
        assert [*corpus.train, *corpus.val] == tokens.tolist()


@pytest.mark.parametrize("start", [b"\x1f\x8b", b"BZh9", b"PK\5\6"])
def test_tokens_that_start_like_an_archive_are_tokens(prepare, start):
    corpus = prepare({"a.bin": start + raw("<u2")(TRAIN)})
    assert corpus.train.tobytes() + corpus.val.tobytes() == start + raw("<u2")(TRAIN)


def test_arrays_beside_nanogpt_files_are_left_out(prepare):
    files = {"train.bin": raw("<u2")(TRAIN), "val.bin": raw("<u2")(VAL)}
    corpus = prepare(files | dict.fromkeys(["offsets.npy", "train_lengths.npy"], npy(VAL)))
    assert (corpus.train.tolist(), corpus.val.tolist()) == (TRAIN.tolist(), VAL.tolist())


def test_nanogpts_folder_is_read_without_its_text(prepare):
    files = {"train.bin": raw("<u2")(TRAIN), "val.bin": raw("<u2")(VAL)}
    others = ["input.txt", "readme.md", "prepare.py", "meta.pkl"]
    corpus = prepare(files | dict.fromkeys(others, b"First Citizen:"))
    assert (corpus.train.tolist(), corpus.val.tolist()) == (TRAIN.tolist(), VAL.tolist())


def test_text_beside_an_unknown_bin_is_refused(prepare):
    with pytest.raises(UserError, match=r"both text and \.bin"):
        prepare({"model.bin": raw("<u2")(TRAIN), "book.txt": b"words"})


@pytest.mark.parametrize("path", ["", "c_text", "c_text*", "c_text.bin", "c_text.idx"])
@pytest.mark.parametrize(
    ("dtype", "code", "documents"), [("<u2", 8, True), ("<i4", 4, True), ("<u2", 8, False)]
)
def test_an_idx_gives_the_width(prepare, path, dtype, code, documents):
    tokens = TRAIN * (1 if code == 8 else 9001)
    files = {"c_text.bin": raw(dtype)(tokens), "c_text.idx": idx([1000, 2000], code, documents)}
    corpus = prepare(files | {"c.jsonl": b'"its source"', "merges.txt": b"a b"}, path)
    assert [*corpus.train, *corpus.val] == tokens.tolist()


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (idx([1000, 2001], 8), r"3,000 tokens, but its \.idx says 3,001"),
        (idx([3000], 7), "no index of integer tokens"),
        (idx([1] * 3000, 8)[:99], "cut short"),
        (idx([3000], 8)[:20], "cut short"),
    ],
    ids=["count", "floats", "lengths", "header"],
)
def test_a_pair_that_does_not_fit_is_refused(prepare, index, cause):
    with pytest.raises(UserError, match=cause):
        prepare({"a.bin": raw("<u2")(TRAIN), "a.idx": index})


BROKEN = [
    ("a.bin", raw("<i4")(TRAIN * 1200), "does not seem to hold"),
    ("a.bin", raw("u1")(TRAIN % 90), "16-bit.*data.token_dtype"),
    ("a.bin", "Слова и word, 字. ".encode() * 200, "does not seem"),
    ("a.bin", raw("<i8")(TRAIN), "data.token_dtype"),
    ("a.npy", raw("<u2")(TRAIN), "no NumPy header"),
    ("a.bin", llmc(TRAIN)[:-400], "2,900 tokens, but its header says 3,000"),
    ("a.npy", npy(TRAIN / 2), "float64"),
    ("a.npy", npy(np.array([{}])), "object"),
    ("a.npy", npy(TRAIN.reshape(10, -1).T), "Fortran"),
    ("a.npy", npy(TRAIN)[:40], "not a whole NumPy file"),
    ("a.npy", npy(np.append(TRAIN, -100)), "-100, which is no token"),
    ("a.npy", npy(TRAIN << 30), "limit of 16,777,216"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[case[2] for case in BROKEN])
def test_what_may_not_be_tokens_is_refused(prepare, name, content, cause):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        prepare({name: content})
