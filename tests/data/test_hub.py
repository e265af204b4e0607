import hashlib
import io
import json
import logging
import os
import socket
import time
from dataclasses import replace
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from loopback_hub import COMMIT, NAME, LoopbackHub, c4_files, split_files
from tokenizers import Tokenizer, models, pre_tokenizers

from repro.cli.main import run
from repro.config.schema import DataConfig
from repro.data import hub as hub_module
from repro.data import tokenizer, writing
from repro.data.cache import prepare_corpus
from repro.data.hub import _may_pass
from repro.errors import UserError
from repro.store.upgrades.token_caches import find_hub_cache

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
# The second shard is padded, so that the client fetches it in several requests.
FILES = c4_files(
    [{"text": RNG.bytes(RNG.integers(200)).hex(), "url": RNG.bytes(pad).hex()} for _ in range(300)]
    for pad in (1, 3000, 1)
)
C4 = DataConfig("hub", NAME, "en")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    import datasets
    import fsspec
    import huggingface_hub
    from datasets.packaged_modules.json.json import JsonConfig

    server = LoopbackHub(FILES)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for module, values in {
        huggingface_hub.constants: {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": False,
        },
        datasets.config: {
            "HF_ENDPOINT": server.url,
            "HF_DATASETS_CACHE": tmp_path / "hf",
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
        },
        # Small reads and batches, so that a small shard has a middle.
        fsspec.spec.AbstractBufferedFile: {"DEFAULT_BLOCK_SIZE": 4096},
        writing: {"BATCH_CHARACTERS": 2000},
        time: {"sleep": lambda seconds: None},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(JsonConfig, "__post_init__", lambda self: setattr(self, "chunksize", 2**16))
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield server
    server.shutdown()
    server.server_close()


def from_files(folder, data=C4):
    """The same documents by another road, with no `datasets` and no resuming."""
    folder.mkdir()
    for name, content in FILES.items():
        (folder / name.rpartition("/")[2]).write_bytes(content)
    files = replace(data, source="files", path=str(folder / "*.gz"), subset=None)
    return prepare_corpus(files, folder / "cache").fingerprint


def in_mid_shard(path, first_byte):
    return "00001" in path and first_byte > 400_000


def test_an_outage_in_mid_shard_changes_no_token(hub, tmp_path, caplog):
    # Eight of each outlast the client's own retries.
    faults = [503] * 8 + [429] * 8 + ["drop"] * 8 + [500] * 8
    hub.fault = lambda *request: faults.pop(0) if faults and in_mid_shard(*request) else None
    assert prepare_corpus(C4, tmp_path).fingerprint == from_files(tmp_path / "files")
    assert not faults
    assert "failed in shard 2" in caplog.text and "again in 4 s" in caplog.text


@pytest.mark.parametrize("settings", [{}, {"tokenizer": "bpe", "vocab_size": 300}])
def test_ctrl_c_loses_nothing_and_reads_no_shard_again(hub, tmp_path, monkeypatch, settings):
    data, written = replace(C4, max_tokens=90_000 if settings else 170_000, **settings), count()
    append = writing.append_text

    def interrupted(pieces, tokenizer, data, folder, on_document, only):
        def note(sizes):
            if next(written) in (400, 450):  # with a document written, but not yet noted
                raise KeyboardInterrupt
            on_document(sizes)

        append(pieces, tokenizer, data, folder, note, only)

    monkeypatch.setattr(hub_module, "append_text", interrupted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            prepare_corpus(data, tmp_path)
    hub.requests.clear()
    corpus = prepare_corpus(data, tmp_path)
    assert corpus.fingerprint == from_files(tmp_path / "files", data)
    assert next(written) < 900
    assert hub.requests[0].endswith(COMMIT)
    # `datasets` opens the first shard for its columns only.
    assert sum("00000" in path for path in hub.requests) <= 1
    assert not (corpus.folder / "progress.json").exists()


@pytest.mark.parametrize(("status", "waits"), [(503, 3), (403, 0)])
def test_a_lasting_failure_ends_with_a_message_and_keeps_the_tokens(
    hub, tmp_path, monkeypatch, caplog, status, waits
):
    caplog.set_level(logging.INFO, "repro")
    monkeypatch.setattr(hub_module, "PATIENCE_SECONDS", 7)
    hub.fault = lambda *request: status if in_mid_shard(*request) else None
    with pytest.raises(UserError, match="Cannot stream"):
        prepare_corpus(C4, tmp_path)
    assert caplog.text.count("Trying again") == waits
    hub.fault = lambda *request: None
    assert prepare_corpus(C4, tmp_path).fingerprint == from_files(tmp_path / "files")
    assert "Resuming in shard 2" in caplog.text


def test_an_outage_between_shards_does_not_read_the_last_one_again(hub, tmp_path, caplog):
    faults = [503] * 8

    def fault(path, first_byte):
        if faults and "00002" in path:
            hub.requests.clear()
            return faults.pop()

    hub.fault = fault
    assert prepare_corpus(C4, tmp_path).fingerprint == from_files(tmp_path / "files")
    assert "failed in shard 3" in caplog.text
    assert not any("00001" in path for path in hub.requests)


def test_a_hub_that_is_down_from_the_start_is_asked_once(hub, tmp_path):
    hub.fault = lambda *request: 503
    with pytest.raises(UserError, match=r"(?s)Cannot stream.*data=stdlib"):
        prepare_corpus(C4, tmp_path)
    assert len(hub.requests) == 1


def documents(tokens):
    return [doc.decode() for doc in tokens.tobytes().split(b"\xff") if doc]


def articles(first, last):
    body = "\n\n It starts . \n\n = = Part = = \n\n Key : \n = Games = \n" + " More . \n" * 20
    return [f"= Article {number} = {body} End {number} ." for number in range(first, last)]


def rows(texts, end="\n"):
    """Lays articles out as WikiText does: a row is a line, and a blank line is an empty row."""
    return [line and line + end for text in texts for line in f"\n {text} ".split("\n")]


POSTS = [f"Post {number}" for number in range(400)]
WITH_VALIDATION = {"train": [POSTS[:300]], "validation": [POSTS[300:350]], "test": [POSTS[350:]]}


def test_a_sets_own_validation_split_validates(hub, tmp_path):
    hub.files = split_files(en=WITH_VALIDATION)
    corpus = prepare_corpus(C4, tmp_path)
    assert (documents(corpus.train), documents(corpus.val)) == (POSTS[:300], POSTS[300:350])
    for settings, read in (
        ({"held_out": False}, POSTS[:300]),
        ({"split": "validation"}, POSTS[300:350]),
    ):
        corpus = prepare_corpus(replace(C4, **settings), tmp_path)
        assert sorted(documents(corpus.train) + documents(corpus.val)) == sorted(read)


@pytest.mark.parametrize(("end", "val_fraction"), [("\n", 0.1), ("", 0.002)])
def test_rows_that_are_lines_stay_lines_and_no_article_is_on_both_sides(
    hub, tmp_path, end, val_fraction
):
    lines = rows(articles(0, 60), end)
    hub.files = split_files(en={"train": [lines[:500], lines[500:]]})
    corpus = prepare_corpus(replace(C4, val_fraction=val_fraction), tmp_path)
    assert sorted(documents(corpus.train) + documents(corpus.val)) == sorted(articles(0, 60))


def test_a_text_file_on_the_hub_reads_as_it_does_on_disk(hub, tmp_path):
    text = "\n".join(POSTS)
    hub.files = {"README.md": b"# Plays", "en/plays.txt": text.encode()}
    corpus = prepare_corpus(replace(C4, subset=None), tmp_path)
    assert corpus.train.tobytes() + corpus.val.tobytes() == text.encode() + b"\xff"


def test_lines_with_a_validation_split_resume_to_the_same_tokens(hub, tmp_path):
    lines = rows(articles(0, 60))
    splits = {"train": [lines[:500], lines[500:]], "validation": [rows(articles(60, 65))]}
    hub.files, data = split_files(en=splits), replace(C4, max_tokens=12_000)
    hub.fault = lambda path, first_byte: 403 if "train-1" in path else None
    with pytest.raises(UserError, match="Cannot stream"):
        prepare_corpus(data, tmp_path)
    assert list(tmp_path.glob("tokens/*/progress.json"))
    hub.fault = lambda *request: None
    corpus = prepare_corpus(data, tmp_path)
    enough = np.searchsorted(np.cumsum([len(text) + 1 for text in articles(0, 60)]), 12_000) + 1
    assert documents(corpus.train) == articles(0, enough)
    assert documents(corpus.val) == articles(60, 65)


def cache_of_0_2(root, texts, position=None):
    """C4's cache as 0.2.0 left it: finished, or stopped at `position`."""
    settings = {"source": "hub", "path": NAME, "subset": "en", "split": "train", "column": "text"}
    settings |= dict.fromkeys(["revision", "encoding", "vocab_size", "max_tokens"])
    settings |= {"tokenizer": "bytes", "val_fraction": 0.05}
    key = json.dumps([1, settings, hashlib.sha256().hexdigest()], sort_keys=True)
    folder = root / "tokens" / hashlib.sha256(key.encode()).hexdigest()[:12]
    folder.mkdir(parents=True)
    tokens = b"".join(text.strip().encode() + b"\xff" for text in texts if text)
    (folder / "train.bin").write_bytes(tokens)
    (folder / "val.bin").write_bytes(b"")
    meta = {"format": 1, "fingerprint": "old", "vocab_size": 256, "dtype": "uint8"}
    meta |= {"train_tokens": len(tokens), "val_tokens": 0, "split_by": "document"}
    meta |= {"unigram_loss": 1.0, "bigram_loss": 1.0}
    records = {"meta": meta, "checked": {"format": 1, "misread": None}}
    if position:
        progress = {"commit": COMMIT, "position": position, "sizes": [len(tokens), 0], "format": 1}
        records = {"progress": progress}
    for name, record in records.items():
        (folder / f"{name}.json").write_text(json.dumps(record))
    return folder


def test_an_old_cache_of_documents_is_kept_though_the_set_has_a_validation_split(hub, tmp_path):
    hub.files = split_files(en=WITH_VALIDATION)
    cache_of_0_2(tmp_path, POSTS[:300])
    for status in (503, None, 503):
        hub.requests.clear()
        hub.fault = lambda *request, status=status: status
        assert prepare_corpus(C4, tmp_path, (), find_hub_cache).fingerprint == "old"
    assert not hub.requests


def test_an_unfinished_read_of_0_2_goes_on_as_it_began(hub, tmp_path):
    hub.files = split_files(en=WITH_VALIDATION)
    folder = cache_of_0_2(tmp_path, POSTS[:9], position=(0, 9))
    corpus = prepare_corpus(C4, tmp_path, (), find_hub_cache)
    assert corpus.folder == folder
    assert sorted(documents(corpus.train) + documents(corpus.val)) == sorted(POSTS[:300])


def test_an_old_cache_of_lines_is_not_used_even_offline(hub, tmp_path, caplog):
    hub.files = split_files(en={"train": [rows(articles(0, 30))]})
    for root in (tmp_path / "online", tmp_path / "offline"):
        cache_of_0_2(root, rows(articles(0, 30)))
    assert documents(prepare_corpus(C4, tmp_path / "online", (), find_hub_cache).train)[
        0
    ] in articles(0, 30)
    hub.fault = lambda *request: 503
    with pytest.raises(UserError, match="Cannot stream"):
        prepare_corpus(C4, tmp_path / "offline", (), find_hub_cache)
    assert caplog.text.count(f"misread the lines of {NAME}") == 2


def test_the_hubs_whole_message_is_shown(hub, tmp_path):
    subsets = [f"a-subset-with-a-long-name-{number}" for number in range(12)]
    hub.files = split_files(**{subset: {"train": [POSTS]} for subset in subsets})
    for subset in (None, "missing"):
        with pytest.raises(UserError) as error:
            prepare_corpus(replace(C4, subset=subset), tmp_path)
        assert all(name in str(error.value) for name in subsets)
    hub.fault = lambda *request: 401
    with pytest.raises(UserError, match=r"Access is restricted\. Please log in"):
        prepare_corpus(DataConfig(tokenizer=NAME), tmp_path)


@pytest.mark.parametrize(("settings", "end"), [(b'{"eos_token": "<end>"}', 2), (None, 1)])
def test_a_hub_tokenizer_has_its_own_end_token_also_offline(hub, tmp_path, settings, end):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "<end>": 2}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hub.files = {"tokenizer.json": backend.to_str().encode()}
    hub.files |= {"tokenizer_config.json": settings} if settings else {}
    (tmp_path / "a.txt").write_text("word " * 99)
    data = DataConfig("files", str(tmp_path / "a.txt"), tokenizer=NAME)
    for cache in ("online", "offline"):
        assert prepare_corpus(data, tmp_path / cache).val[-1] == end
        hub.fault = lambda *request: 503


@pytest.mark.parametrize("special", [["</s>"], ["</s>", "<end>"]])
def test_settings_out_of_reach_matter_only_if_there_is_a_choice(hub, tmp_path, special):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "<end>": 2}, "<unk>"))
    backend.add_special_tokens(special)
    hub.files = {"tokenizer.json": backend.to_str().encode()}
    hub.fault = lambda path, first_byte: 503 if "config" in path else None
    if len(special) == 1:
        assert tokenizer.load(NAME)[1] == "</s>"
    else:
        with pytest.raises(UserError, match=r"tokenizer_config\.json"):
            tokenizer.load(NAME)


def test_c4_streams_from_files_in_its_format(hub, tmp_path, capsys):
    (tmp_path / "c4/en").mkdir(parents=True)
    for name, content in hub.files.items():
        (tmp_path / "c4" / name).write_bytes(content)
    overrides = [f"data.path={tmp_path}/c4", "data.tokenizer=bytes", "data.val_fraction=0.05"]
    assert run(["prepare", "data=c4", *overrides, f"run.cache_dir={tmp_path}/cache"]) == 0
    assert from_files(tmp_path / "files") in capsys.readouterr().out
    assert not hub.requests


def test_a_little_of_a_large_parquet_shard_is_not_fetched_whole(hub, tmp_path):
    rows = [os.urandom(1000).hex() + "\nx" for _ in range(1000)]
    stream, group = io.BytesIO(), pa.table({"text": rows})
    with pq.ParquetWriter(stream, group.schema, compression="none", use_dictionary=False) as writer:
        for _ in range(60):
            writer.write_table(group)
    hub.files = {"train.parquet": stream.getvalue(), "README.md": b"---\nlicense: mit\n---\n"}
    starts = []
    hub.fault = lambda path, first_byte: starts.append(first_byte)
    prepare_corpus(DataConfig("hub", NAME, max_tokens=100_000), tmp_path)
    size = len(stream.getvalue())
    assert [start for start in starts if size / 4 < start < size * 0.9] == []


def test_a_refused_connection_is_waited_out_even_if_the_client_has_closed_itself():
    """huggingface_hub 1.4.1 raises this in place of the ConnectError."""
    assert _may_pass(RuntimeError("Cannot send a request, as the client has been closed."))
    assert not _may_pass(RuntimeError("Another error."))
