"""An edit to anything that shapes a user's model makes new runs, and nothing else does."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, read_strict_json
from stacks import train_cells

import repro
from repro.cli.main import run
from repro.config.compose import compose, make_loader, to_config
from repro.curves.keys import size_free_key
from repro.curves.study import load_study
from repro.errors import UserError
from repro.sweep.cells import make_cells
from repro.sweep.machine import this_machine
from repro.sweep.registration import register

SETTINGS = (
    "data=files", "data.path=text.txt", "run.cache_dir=cache", "model.width=4", "model.heads=1",
    "model.depth=1", "train.steps=3", "train.batch_size=4", "train.seq_len=8",
    "train.eval_tokens=64", "train.precision=fp32", "run.compile=false", "run.device=cpu",
    "out_dir=own/sweep",
)  # fmt: skip
VARIANT, BLOCK = "norm=scaled", "arch.block=stored_block.Extra"
FACTORY = "arch=custom arch.factory=stored_model.build"
CODE = Path("own/code")


def forget_code():
    """Does what starting another command would."""
    for name in [name for name in sys.modules if name.startswith("stored_")]:
        del sys.modules[name]
    for name in ("summary._summaries", "fingerprint._measured", "optimizer_check._tried"):
        module, cache = name.split(".")
        getattr(sys.modules.get(f"repro.custom.{module}"), cache, {}).clear()
    sys.modules["repro.config.file_audit"]._read.clear()


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Works in a copy of a sweep that 0.2.0 trained."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/releases/0.2.0", tmp_path / "copy"))
    monkeypatch.syspath_prepend(CODE.absolute())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget_code()


def cells(*overrides):
    forget_code()
    loader = make_loader(str(CODE))
    configs = [to_config(compose(loader, [*SETTINGS, *text.split()])) for text in overrides]
    register(made := make_cells(configs, this_machine()))
    return made


def is_finished(overrides):
    return cells(overrides)[0].folder.result().is_finished


def edit(name, old, new):
    text = (CODE / name).read_text()
    assert old in text
    (CODE / name).write_text(text.replace(old, new))


def curve_count():
    return len(load_study([Path("own/sweep")]).curves)


EDITS = [(VARIANT, "stored_helper.py"), (FACTORY, "stored_model.json")]


@pytest.mark.parametrize(("model", "name"), EDITS)
def test_a_stored_sweep_resumes_until_a_file_changes_and_again_once_it_is_restored(model, name):
    assert is_finished(model)
    cells(f"{model} optim.lr=1")
    assert curve_count() == 4
    edit(name, "1", "1.0000001")  # too little to show in the outputs
    assert not is_finished(model)
    assert curve_count() == 5
    edit(name, "1.0000001", "1")
    assert is_finished(model)


@pytest.mark.parametrize(("model", "name"), EDITS)
def test_an_edit_from_before_the_upgrade_shows_in_the_initial_loss(model, name):
    origin = read_strict_json(next(Path("own/sweep").glob("runs/*/result.json")))["provenance"]
    if origin["torch"].partition("+")[0] != torch.__version__.partition("+")[0]:
        pytest.skip("another torch may draw other weights")
    edit(name, "1", "3")
    assert not is_finished(model)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.1 * scale", "0.1 * KNOB"),
        ("nn.Linear(width, width),", "nn.Linear(width, width, bias=KNOB > 1),"),
        (
            "nn.Embedding(vocab_size, width)",
            "nn.Embedding(vocab_size, width, padding_idx=1 - KNOB)",
        ),
    ],
    ids=["outputs", "shapes", "initial weights"],
)
def test_what_no_file_holds_makes_new_runs_too(monkeypatch, old, new):
    edit("stored_model.py", old, new.replace("KNOB", "int(__import__('os').environ['KNOB'])"))
    names = []
    for value in "1212":
        monkeypatch.setenv("KNOB", value)
        names.append(cells(FACTORY)[0].folder.path.name)
    assert names[0] == names[2] != names[1] == names[3]


def test_a_new_size_joins_the_old_ones_only_while_the_model_is_the_same():
    def setting(overrides):
        (cell,) = cells(overrides)
        return size_free_key(load_study([cell.out_dir]).by_folder[cell.folder])

    stored = setting(FACTORY)
    assert setting(f"{FACTORY} model.width=8") == stored
    edit("stored_model.json", "1", "2")
    assert setting(f"{FACTORY} model.width=12") == setting(FACTORY) != stored


def test_a_model_with_unseeded_weights_a_log_and_a_plain_folder_of_modules_resumes():
    (CODE / "stored_parts").mkdir()
    (CODE / "stored_parts/slope.py").write_text("SLOPE = 1")
    start = (
        "    import numpy, torch, stored_parts.slope\n"
        "    open('log', 'a+').write('x'), open('log').read()\n"
        "    layers[0].weight.data = torch.tensor(numpy.random.default_rng().random((4, 4)))\n"
    )
    edit("stored_model.py", "    return nn", f"{start}    return nn")
    (first,) = cells(FACTORY)
    assert cells(FACTORY)[0].folder == first.folder
    edit("stored_parts/slope.py", "1", "2")
    assert cells(FACTORY)[0].folder != first.folder


def test_a_blocks_stored_runs_train_again_only_where_its_matrix_was_missed():
    plain, mup = cells(BLOCK, f"{BLOCK} optim.mup_base_width=2")
    assert plain.folder.result().is_finished and plain.folder.header().facts.size == 13 * 4 * 4
    assert not mup.folder.result().is_finished and curve_count() == 5
    assert cells(f"{BLOCK} optim.mup_base_width=2")[0].folder == mup.folder


def test_an_edit_stops_the_runs_that_wait_and_their_loading_and_curing(capsys):
    done, waiting = cells(f"{FACTORY} optim.lr=1", f"{FACTORY} optim.lr=2")
    train_cells([done])
    assert repro.load_model(done.folder.path, CODE)[2].negative_slope == 0.1
    edit("stored_model.json", "1", "2")
    train_cells([waiting])
    assert "stored_model.json changed during the sweep" in waiting.folder.result().error
    with pytest.raises(UserError, match=r"the file stored_model\.json"):
        repro.load_model(done.folder.path, CODE)
    forget_code()
    assert run(["cure", str(done.folder.path), "--config-dir", str(CODE)]) == 2
    assert "the file stored_model.json" in capsys.readouterr().err


SCHEDULE = """
import repro, stored_parts.level
class Flat(repro.Schedule):
    def level(self, *_):
        return stored_parts.level.LEVEL
"""


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("optim.name=stored_optimizer.build", "stored_optimizer.json"),
        ("optim.schedule=stored_schedule.Flat", "stored_parts/level.py"),
    ],
)
def test_a_file_behind_an_optimiser_or_a_schedule_makes_new_runs_too(setting, name):
    shutil.copytree(ROOT / "tests/releases/0.3.0/own", "own", dirs_exist_ok=True)
    (CODE / "stored_schedule.py").write_text(SCHEDULE)
    (CODE / "stored_parts").mkdir()
    (CODE / "stored_parts/level.py").write_text("LEVEL = 0.9")
    (first,) = cells(setting)
    assert first.folder.result().is_finished == ("optim.name" in setting)
    edit(name, "0.9", "0.5")
    assert cells(setting)[0].folder != first.folder
    edit(name, "0.5", "0.9")
    assert cells(setting)[0].folder == first.folder
