"""A report replaces only what a report wrote."""

import shutil

import pytest
from matplotlib.figure import Figure

from repro.cli.main import run
from repro.errors import UserError
from repro.report import ownership
from repro.report.ownership import MANIFEST, replace_files

TABLE = "norm,size,lr,final_loss\na,1M,1,2\na,1M,2,3\na,2M,1,2\na,2M,2,4\n"
SUMMARIES = ["summary.json", "summary.csv", "summary.md", "summary.tex"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    (root / "losses.csv").write_text(TABLE)
    (root / "out").mkdir()
    for name in ("attention.pdf", "attention_2.png"):
        (root / "out" / name).write_text("mine")
    assert run(["report", str(root / "losses.csv"), "--out", str(root / "out")]) == 0
    return root / "out"


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "out")


@pytest.mark.slow
def test_a_refresh_removes_stale_files_and_keeps_the_users(folder):
    assert "sensitivity_vs_size.png" in contents(folder)
    for name in ("attention_1.png", "attention_1.pdf"):
        Figure((1, 1)).savefig(folder / name)
    mine = {name: content for name, content in contents(folder).items() if "attention" in name}
    assert len(mine) == 4
    replace_files(folder, {"summary.json": b"new", "index.html": b"new"})
    assert contents(folder) == {**mine, "summary.json": b"new", "index.html": b"new"}


@pytest.mark.parametrize("name", ["index.html", "runs.csv", "lr_sensitivity.pdf", *SUMMARIES])
def test_a_file_that_is_foreign_or_edited_stops_the_report(folder, tmp_path, name):
    files = contents(folder)
    (tmp_path / "other").mkdir()
    for place, content in ((folder, files[name] + b"\na remark"), (tmp_path / "other", b"{}")):
        (place / name).write_bytes(content)
        before = contents(place)
        with pytest.raises(UserError, match=f"holds {name}, which no report wrote"):
            replace_files(place, {n: b"new" for n in files if "attention" not in n})
        assert contents(place) == before


def test_a_report_that_was_cut_short_can_be_refreshed(folder, monkeypatch):
    def fail_on_the_second(path):
        if path.name == "runs.csv":
            raise KeyboardInterrupt
        return replacing(path)

    replacing = ownership.replacing
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ownership, "replacing", fail_on_the_second)
        replace_files(folder, {"summary.json": b"1", "runs.csv": b"1"})
    replace_files(folder, {"summary.json": b"2", "runs.csv": b"2"})
    assert (folder / "summary.json").read_bytes() == (folder / "runs.csv").read_bytes() == b"2"


def test_a_report_that_was_copied_without_its_manifest_is_kept_beside_the_new_one(folder):
    (folder / MANIFEST).unlink()
    table = folder / "runs.csv"
    table.write_bytes(edited := table.read_bytes() + b"my note\n")
    replace_files(folder, {"summary.json": b"new", "runs.csv": b"new"})
    assert table.read_bytes() == b"new"
    assert (folder / "superseded-1/runs.csv").read_bytes() == edited
    assert (folder / "attention.pdf").read_text() == "mine"


def test_the_lock_is_not_taken_through_a_link(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.report.lock").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="is a link"):
        replace_files(tmp_path / "out", {"summary.json": b"new"})
    assert not (tmp_path / "elsewhere").exists()
