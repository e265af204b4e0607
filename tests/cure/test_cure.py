"""`repro cure`: its remedies, its conclusions, and branches from a snapshot."""

import json
import logging
import math
import shutil
import time
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, results, tiny_config
from stacks import train_cells

import repro
from repro.analysis.causes import AttentionLogitGrowth
from repro.cli.main import run
from repro.config.overrides import with_overrides
from repro.cure.budget import stopping_after
from repro.cure.case import read_case
from repro.cure.experiment import summarise, train_trials
from repro.cure.remedies import from_the_start, in_mid_run
from repro.cure.scoring import conclude, make_scale
from repro.cure.trials import REFERENCE, plan_cure
from repro.curves.study import load_study
from repro.custom.build import make_model
from repro.custom.model import UserModel
from repro.report.cures import cure_view
from repro.report.html import render_page
from repro.store.checkpoint import SNAPSHOT, saved_steps
from repro.store.records import Result
from repro.store.run_folder import HEAD_MAPS, METRICS, PROBES, RunFolder
from repro.sweep import pool
from repro.sweep.assembly import make_stack
from repro.sweep.cells import make_cells
from repro.sweep.local import LocalRunner
from repro.sweep.machine import this_machine
from repro.sweep.registration import register
from repro.sweep.stacking import as_stack

SMALL = ("model.depth=1", "train.steps=16", "probe.every=4", "optim.warmup=0.5")
QUICK = "run.workers=1", "run.checkpoint_seconds=60"
ATTENTION, DRIFT, SPIKE = "attention_logit_growth", "output_logit_drift", "optimizer_spike"


def cells_of(out_dir, *changes):
    configs = [with_overrides(tiny_config(*SMALL), change.split()) for change in changes]
    cells = make_cells([replace(c, out_dir=str(out_dir)) for c in configs], this_machine())
    register(cells)
    return cells


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cure") / "sweep"
    logging = "run.checkpoint_seconds=0 probe.each_step=true"
    cells = cells_of(folder, *(f"optim.lr={lr} {logging}" for lr in (0.003, 0.1, 1)))
    train_cells(as_stack(cells))
    return folder


@pytest.fixture
def sweep(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "my sweep")


def at(sweep, lr):
    (path,) = sweep.glob(f"runs/*-lr{lr}-*")
    return RunFolder(path)


def cure(capsys, folder, *arguments):
    assert run(["cure", str(folder.path), "--json", *QUICK, *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def made_up(folder, losses, final_loss):
    folder.write_header(replace(folder.header(), init_loss=6.0))
    folder.append(METRICS, [{"step": step, "loss": x} for step, x in enumerate(losses, start=1)])
    folder.write_result(Result(status="finished", final_loss=final_loss, steps_done=len(losses)))
    return folder


def case_of(out_dir, config):
    (cell,) = make_cells([replace(config, out_dir=str(out_dir))], this_machine())
    register([cell])
    return read_case(made_up(cell.folder, [4.0] * 16, 4.0).path, 0.2, [], ROOT / "tests/custom")


@pytest.mark.slow
def test_trials_resume_can_be_copied_and_leave_the_sweep_alone(sweep, capsys, caplog):
    failed, before = at(sweep, 1), results(sweep)
    cure(capsys, failed, "--dry-run")
    assert "will take about" in caplog.text and not (failed.path / "cures").exists()
    first = cure(capsys, failed, "--max-runs", "1")
    assert [t["overrides"] for t in first["trials"]] == [["norm=layernorm"]]
    assert first["conclusion"] == "incomplete"
    (done,) = failed.path.glob("cures/runs/*/result.json")
    written = done.stat().st_mtime_ns

    whole = cure(capsys, failed)
    assert done.stat().st_mtime_ns == written and whole["untried"] == 0
    assert whole["final_loss"] == before[failed.path.name]["final_loss"]
    losses = [trial["final_loss"] for trial in whole["trials"]]
    assert losses == sorted(losses) and len(losses) >= 14
    best = min(result["final_loss"] for result in before.values())
    start = min(whole["final_loss"], before[failed.path.name]["init_loss"])
    assert whole["trials"][0]["share"] == pytest.approx((start - losses[0]) / (start - best))
    assert whole["repeat"]["exact"]
    for trial in whole["trials"]:
        assert not any(override.startswith("optim.lr=") for override in trial["overrides"])
        assert RunFolder(failed.path / trial["folder"]).read(METRICS)[0]["step"] == 1
    # Hydra makes the same run of the printed overrides.
    (trial,) = (t for t in whole["trials"] if t["purpose"] == "several at once")
    copied = tiny_config(*SMALL, "optim.lr=1", "probe.each_step=true", *trial["overrides"])
    assert trial["folder"].endswith(make_cells([copied], this_machine())[0].folder.path.name)

    study = load_study([sweep])
    assert results(sweep) == before and len(study.runs) == 3
    assert whole["text"] in render_page(study)
    view = cure_view(whole)
    assert view["table"][view["winner"] + 1][-1] == " ".join(whole["trials"][0]["overrides"])
    assert view["reference"] in before
    assert not any("_" in row[-2] for row in view["table"])


def test_a_branch_with_no_change_is_the_run_bit_for_bit(sweep, capsys):
    failed = at(sweep, 1)
    (kept,) = saved_steps(failed, SNAPSHOT)
    assert 0 < kept < AttentionLogitGrowth().sign(replace(failed.logs(), heads=None)).step
    assert saved_steps(at(sweep, 0.003), SNAPSHOT) == []

    rescue = cure(capsys, failed, "--at", str(kept), "--at", "13")
    replay = RunFolder(failed.path / rescue["repeat"]["folder"])
    assert replay.result().provenance["resumed_at"] == kept and rescue["repeat"]["exact"]
    for log in (METRICS, PROBES, HEAD_MAPS):
        assert (replay.path / log).read_bytes() == (failed.path / log).read_bytes()
    assert {trial["from_step"] for trial in rescue["trials"]} == {kept, 13}
    for trial in rescue["trials"]:
        step, rows = trial["from_step"], RunFolder(failed.path / trial["folder"]).read(METRICS)
        assert rows[:step] == failed.read(METRICS)[:step] and len(rows) == 16
        assert trial["final_loss"] != rescue["final_loss"]
        if trial["purpose"] == "a lower LR":  # the same weights meet the same batch
            assert rows[step]["loss"] == failed.read(METRICS)[step]["loss"]


def test_a_damaged_snapshot_is_made_again_from_the_start(sweep, capsys):
    failed = at(sweep, 1)
    next(failed.path.glob("snapshot-*")).write_bytes(b"PK")
    rescue = cure(capsys, failed, "--rescue", "--max-runs", "1")
    assert rescue["repeat"]["from_step"] == 0 and rescue["repeat"]["exact"]
    assert rescue["conclusion"] == "incomplete"


def test_each_lr_factor_moves_its_own_weights_and_skipping_shifts_the_batches(corpus):
    base = tiny_config(*SMALL, "norm=layernorm", "optim.weight_decay=0")
    expected = {
        "qk": ("attention.q.weight", "attention.k.weight"),
        "vo": ("attention.v.weight", "attention.out.weight"),
        "mlp": ("up.weight", "down.weight"),
        "gain": ("gain",),
    }
    changes = [f"optim.{group}_lr_factor=0" for group in expected]
    stack = make_stack(
        [with_overrides(base, [c]) for c in (*changes, "train.skip_batches=3")], corpus
    )

    def windows(step, run):
        stack.load_inputs(step)
        return stack._windows[:, run].clone()

    assert torch.equal(windows(2, -1), windows(5, 0))
    stack.step = 0
    before = {name: weight.clone() for name, weight in stack.weights().items()}
    stack.train_step()
    for index, endings in enumerate(expected.values()):
        still = [n for n, w in stack.weights().items() if torch.equal(w[index], before[n][index])]
        assert still and still == [name for name in before if name.endswith(endings)]


def test_a_users_matrices_are_grouped_by_their_names():
    names = {
        "self_attn.q_proj": "qk", "attention.wk": "qk", "attn.c_attn": "qk", "qkv": "qk",
        "attention.query_key_value": "qk", "self_attn.o_proj": "vo", "attn.c_proj": "vo",
        "wv": "vo", "mlp.c_proj": "mlp", "block_sparse.up_proj": "mlp",
    }  # fmt: skip
    for path, group in names.items():
        module = torch.nn.Linear(4, 4)
        for name in reversed(path.split(".")):
            module = torch.nn.ModuleDict({name: module})
        groups = UserModel(module, 256, False, False).parts().lr_groups
        assert {g: list(found) for g, found in groups.items() if found} == {
            group: [f"user.{path}.weight"]
        }
    assert make_model(tiny_config("model.tie_embeddings=true"), 256).parts().lr_groups["head"] == []


def test_no_remedy_is_on_already_or_out_of_the_models_reach(tmp_path):
    on = "norm=rmsnorm norm.gain=false optim.zclip=true loss.center=true optim.weight_decay=0.1"
    case = case_of(tmp_path / "ours", with_overrides(tiny_config(*SMALL), on.split()))
    tried = " ".join(o for r in (*from_the_start(case), *in_mid_run(case, 5)) for o in r.overrides)
    assert not any(word in tried for word in ("norm=", "gain=", "zclip", "center", "decay", "warm"))
    assert "loss.z_loss=0.001" in tried and "norm.cap" in tried

    custom = tiny_config(*SMALL, "arch=custom", "arch.factory=test_own_model.Tiny")
    case = case_of(tmp_path / "theirs", custom)
    plan = plan_cure(case)
    (own,) = (trial.remedy for trial in plan if trial.remedy.cause == ATTENTION)
    assert own.overrides == ("optim.qk_lr_factor=0.1",)
    tried = " ".join(
        o for r in (*(t.remedy for t in plan), *in_mid_run(case, 5)) for o in r.overrides
    )
    (own,) = (trial.remedy for trial in plan if trial.remedy.cause == "residual_growth")
    assert own.overrides == ("optim.mlp_lr_factor=0.1",)  # it has no matrix for v or out
    assert "norm" not in tried and "head_lr" not in tried
    # With no sweep around it, lower LRs set the goal.
    lower = [trial.cell.config.optim.lr for trial in plan if trial.role == REFERENCE]
    assert sorted(lower) == [1e-4, 3e-4, 1e-3]


def test_short_trials_are_compiled_only_where_the_run_left_its_code(sweep, monkeypatch):
    machine = type(this_machine())
    monkeypatch.setattr(machine, "lacks_to_compile", lambda self, device: None)
    case = read_case(at(sweep, 1).path, 0.2, ["run.compile=true"])
    assert not any(trial.cell.config.run.compile for trial in plan_cure(case))
    monkeypatch.setattr("repro.cure.trials.compiled_marker", lambda _, width: sweep)
    stacks = []
    monkeypatch.setattr(
        LocalRunner, "train", lambda runner, cells: stacks.extend(runner.stacks(cells))
    )
    train_trials(plan_cure(case)[:8])
    assert {cell.config.run.compile for stack in stacks for cell in stack} == {True, False}
    for cell in (cell for stack in stacks for cell in stack):
        is_same_model = cell.config.norm["name"] == "none" and not cell.config.loss.center
        is_same_model &= cell.config.arch.norm_place == "pre"
        assert cell.config.run.compile == is_same_model == (cell.stack_width == 3)


def test_a_spike_that_the_final_loss_hides_is_measured_by_its_height(tmp_path):
    calm = [2 + 0.01 * math.sin(step) for step in range(300)]
    spiky = [loss + 2 * (150 <= step < 170) for step, loss in enumerate(calm)]
    curves = spiky, calm, [loss + 1.5 for loss in calm]
    cells = cells_of(tmp_path, "optim.beta2=0.99", "optim.beta2=0.9", "optim.beta2=0.8")
    failed, cured, untrained = (
        made_up(cell.folder, curve, curve[-1]) for cell, curve in zip(cells, curves, strict=True)
    )
    scale = make_scale(read_case(failed.path, 0.2), cured)
    shares = [scale.share(scale.harm(folder)) for folder in (failed, cured, untrained)]
    assert scale.measure == "spike" and shares == pytest.approx([0, 1, 0.25], abs=0.02)


@pytest.mark.parametrize(("cured", "expected"), [(3.0, "suggests"), (3.9, "no_failure")])
def test_where_no_lower_lr_helps_the_best_trial_sets_the_goal(tmp_path, cured, expected):
    case = case_of(tmp_path, tiny_config(*SMALL))
    plan = plan_cure(case)
    register([trial.cell for trial in plan])
    assert summarise(case, "cure", plan)["conclusion"] == "incomplete"
    for trial in plan:
        made_up(trial.cell.folder, [4.0], cured if trial.remedy.cause == "adam_epsilon" else 4.0)
    assert summarise(case, "cure", plan)["conclusion"] == expected


@pytest.mark.parametrize(
    ("named", "shares", "expected"),
    [
        (ATTENTION, (0.9, 0.1, 0.4), "confirms"),
        (ATTENTION, (0.4, 0.9, 0.1), "contradicts"),
        (ATTENTION, (0.9, 0.6, 0.1), "no_single_cure"),
        (ATTENTION, (0.4, 0.1, -1.0), "no_single_cure"),
        ("unknown", (0.1, 0.1, 0.8), "suggests"),
    ],
)
def test_a_cause_is_right_when_its_cure_alone_works(named, shares, expected):
    pairs = zip((ATTENTION, DRIFT, SPIKE, ""), (*shares, 1.0), strict=True)
    assert conclude(named, [{"cause": c, "share": s} for c, s in pairs], [])[0] == expected


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ((0.6, 0.7, 0.1), "confirms"),
        ((0.2, 0.7, 0.1), "no_single_cure"),
        ((0.2, 0.7, 0.6), "contradicts"),
    ],
)
def test_the_cure_of_a_second_blamed_sign_is_no_control(shares, expected):
    trials = [
        {"cause": c, "share": s} for c, s in zip((ATTENTION, DRIFT, SPIKE), shares, strict=True)
    ]
    assert conclude(ATTENTION, trials, [], [ATTENTION, DRIFT])[0] == expected


def test_the_budget_interrupts_what_overruns_it():
    with stopping_after(0.01):
        time.sleep(60)
        pytest.fail("it was not stopped")
    with pytest.raises(KeyboardInterrupt), stopping_after(60):
        raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore:.*adam_epsilon")
def test_a_healthy_run_trains_nothing_and_bad_input_says_why(sweep, tmp_path, capsys):
    healthy, failed = at(sweep, 0.003), at(sweep, 1)
    assert cure(capsys, healthy)["conclusion"] == "no_failure"
    assert not (healthy.path / "cures").exists()

    weight = torch.ones(10, requires_grad=True)
    optimizer = torch.optim.Adam([weight], 1e-3, eps=1e-2)
    with repro.Recorder(tmp_path / "own", norm="any", lr=1e-3) as recorder:
        weight.grad = torch.full((10,), 1e-4)
        optimizer.step()
        recorder.step(1, 1.0, optimizer)
        recorder.probe(1, optimizer=optimizer)
        recorder.finish(1.0)
    header = healthy.header()
    healthy.write_header(replace(header, settings={**header.settings, "corpus": "other"}))
    (at(sweep, 0.1).path / "result.json").unlink()
    for arguments, words in (
        ([tmp_path / "own"], "lower Adam's eps"),
        ([sweep], "holds 3 runs"),
        ([healthy.path], "the data has changed"),
        ([at(sweep, 0.1).path], "has not finished"),
        ([failed.path, "optim.lr=0.1"], "cannot be set here"),
        ([failed.path, "run.worker=1"], "Did you mean run.workers"),
        ([failed.path, "--at", "16"], "from 1 to 15"),
    ):
        assert run(["cure", *map(str, arguments)]) == 2
        assert words in capsys.readouterr().err


def test_trials_in_other_processes_are_as_quiet(caplog):
    record = logging.makeLogRecord({"name": "repro.quiet", "levelno": logging.WARNING, "msg": "x"})
    for level, count in ((logging.ERROR, 0), (logging.INFO, 1)):
        logging.getLogger("repro.quiet").setLevel(level)
        pool._relay(record)
        assert len(caplog.records) == count


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text.replace("  steps: 16", "  steps: 8"), "train.steps"),
        (lambda text: text.replace("val_fraction: 0.05", "val_fraction: 0.1"), "were edited"),
        (lambda text: text[: text.index("wandb:")], "cut short"),
    ],
)
def test_an_edited_config_is_refused_by_name(sweep, capsys, edit, words):
    path = at(sweep, 1).path / "config.yaml"
    path.write_text(edit(path.read_text()))
    assert run(["cure", str(path.parent)]) == 2
    message = capsys.readouterr().err
    assert words in message and "config.yaml" in message
    assert not (path.parent / "cures").exists()
