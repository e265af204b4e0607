import logging
import socket
import time
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from loopback_hub import COMMIT, NAME, LoopbackHub, c4_files

from repro.cli.main import run
from repro.config.schema import DataConfig
from repro.data import hub as hub_module
from repro.data import writing
from repro.data.cache import prepare_corpus
from repro.errors import UserError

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

    def interrupted(pieces, tokenizer, data, folder, on_document):
        def note(sizes):
            if next(written) in (400, 450):  # with a document written, but not yet noted
                raise KeyboardInterrupt
            on_document(sizes)

        append(pieces, tokenizer, data, folder, note)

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
    with pytest.raises(UserError, match=r"Cannot stream.*data=stdlib"):
        prepare_corpus(C4, tmp_path)
    assert len(hub.requests) == 1


def test_c4_streams_from_files_in_its_format(hub, tmp_path, capsys):
    (tmp_path / "c4/en").mkdir(parents=True)
    for name, content in hub.files.items():
        (tmp_path / "c4" / name).write_bytes(content)
    overrides = [f"data.path={tmp_path}/c4", "data.tokenizer=bytes", "data.val_fraction=0.05"]
    assert run(["prepare", "data=c4", *overrides, f"run.cache_dir={tmp_path}/cache"]) == 0
    assert from_files(tmp_path / "files") in capsys.readouterr().out
    assert not hub.requests
