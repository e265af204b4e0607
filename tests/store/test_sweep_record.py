"""sweep.json records each command, so that no run.json is written twice for it."""

from helpers import TINY, read_strict_json

from repro.config.compose import expand, make_loader
from repro.store.run_folder import find_runs
from repro.store.sweep_record import Command, read_commands, read_headers
from repro.sweep.local import LocalRunner
from repro.sweep.registration import register

TIED = "optim.min_lr=${times_lr:0.1}"


def ask(out_dir, *overrides, is_search=False):
    more = [f"out_dir={out_dir}", f"run.in_search={is_search}"]
    cells = LocalRunner().plan(expand(make_loader(), [*TINY, *overrides, *more]))
    register(cells, Command(list(overrides), is_search))
    return cells


def test_a_command_is_recorded_once_with_its_axes_ties_and_runs(tmp_path):
    for _ in range(2):
        cells = ask(tmp_path, "optim.lr=0.01,0.1", "seed=0,1", TIED)
    (command,) = read_strict_json(tmp_path / "sweep.json")["commands"]
    assert command["overrides"] == ["optim.lr=0.01,0.1", "seed=0,1", TIED]
    assert command["axes"] == {"optim.lr": [0.01, 0.1], "seed": [0, 1]}
    request = {"ties": {"optim.min_lr": "0.1 x LR"}, "warmup_steps": None}
    assert command["runs"] == {cell.folder.path.name: request for cell in cells}


def test_a_later_command_adds_to_a_runs_header_without_writing_it(tmp_path):
    (cell,) = ask(tmp_path, "optim.lr=0.01", "optim.min_lr=0.001", is_search=True)
    before = (cell.folder.path / "run.json").read_bytes()
    ask(tmp_path, "optim.lr=0.01", TIED)
    header = read_headers([cell.folder])[cell.folder]
    assert (header.lr_ties, header.in_search) == ([{}, {"optim.min_lr": "0.1 x LR"}], False)
    assert (cell.folder.path / "run.json").read_bytes() == before


def test_a_damaged_record_leaves_each_run_its_own_header(tmp_path):
    ask(tmp_path, "optim.lr=0.01", TIED)
    for damaged in ("", '{"format": 1, "commands": [{"runs": 3}]}'):
        (tmp_path / "sweep.json").write_text(damaged)
        (header,) = read_headers(find_runs(tmp_path)).values()
        assert (read_commands(tmp_path), header.lr_ties) == ([], [{"optim.min_lr": "0.1 x LR"}])
