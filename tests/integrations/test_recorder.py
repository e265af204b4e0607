import argparse
import copy
import enum
import math
import pickle
import resource
import subprocess
import sys
import types
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import results
from torch import nn

import repro
from repro.config.identity import folder_name
from repro.errors import UserError
from repro.store.run_folder import METRICS, PROBES, RunFolder
from repro.store.wandb_files import Destination, known_id, remember_id


def test_the_recorder_tells_a_crash_from_a_divergence_and_keeps_finished_runs(tmp_path):
    with pytest.raises(ZeroDivisionError), repro.Recorder(tmp_path, norm="../a", lr=1) as run:
        run.step(1, 1 / 0)
    with repro.Recorder(tmp_path, norm="b", lr=1) as run:
        run.step(1, 5.0)
        run.step(2, math.nan)
        run.finish(math.nan)
    found = {r["norm"]: (r["status"], r["verdict"]) for r in results(tmp_path).values()}
    assert found == {"../a": ("failed", None), "b": ("finished", "diverged")}
    with pytest.raises(UserError, match="overwrite=True"):
        repro.Recorder(tmp_path, norm="b", lr=1)


def test_the_recorder_names_an_optimiser_starved_by_eps(tmp_path):
    weight = torch.ones(10, requires_grad=True)
    optimizer = torch.optim.Adam([weight], 1e-3, eps=1e-2)
    with repro.Recorder(tmp_path, norm="any", lr=1e-3) as run:
        for step in range(1, 5):
            weight.grad = torch.full((10,), 1e-4)
            optimizer.step()
            run.step(step, 1.0, optimizer)
            run.probe(step, optimizer=optimizer)
        result = run.finish(1.0)
    assert (result["verdict"], result["cause"]) == ("stable", "adam_epsilon")
    assert result["evidence"][0]["value"] == pytest.approx(0.01, rel=1e-4)


def spiking(step):
    return 3 + 5 * math.exp(-step / 10) + 4 * (60 <= step < 70)


def attempt(out_dir, steps, loss=spiking, **options):
    with repro.Recorder(out_dir, norm="a", lr=0.01, **options) as run:
        run.probe(steps[0] - 1)
        for step in steps:
            run.step(step, loss(step))
            if step % 50 == 0:
                run.probe(step)
    return run


def steps_in(folder, log=METRICS):
    return [row["step"] for row in folder.read(log)]


@pytest.mark.filterwarnings("ignore:.*loss jumped", "error:repro.Recorder")
def test_a_restart_continues_the_log_and_a_torn_line_is_mended(tmp_path):
    first = attempt(tmp_path, range(1, 101), init_loss=8.5)
    with (first.folder.path / METRICS).open("a") as log:
        log.write('{"step":101,"lo')
    second = attempt(tmp_path, range(101, 201), init_loss=3.0)
    result = second.finish(3.0)
    assert (result["verdict"], result["init_loss"], second.alerts) == ("spiked", 8.5, [])
    assert steps_in(second.folder) == list(range(1, 201))
    assert steps_in(second.folder, PROBES) == [0, 50, 100, 150, 200]


@pytest.mark.filterwarnings("ignore:.*loss jumped")
@pytest.mark.parametrize(("start", "init_loss"), [(51, spiking(1)), (1, 3.0)])
def test_steps_that_a_restart_repeats_are_set_aside(tmp_path, start, init_loss):
    folder = attempt(tmp_path, range(1, 101)).folder
    remember_id(folder.path, to := Destination("offline", "p", "g"), "sent")
    with pytest.warns(UserWarning, match="superseded-1"):
        run = attempt(tmp_path, range(start, 121), lambda step: 3.0)
    assert (steps_in(folder), steps_in(folder, PROBES)) == (list(range(1, 121)), [0, 50, 100])
    assert run.result["init_loss"] == init_loss
    replaced = RunFolder(folder.path / "superseded-1").read(METRICS)
    assert [row["loss"] for row in replaced] == pytest.approx(list(map(spiking, range(start, 101))))
    assert known_id(folder.path, to) is None


def test_an_alert_is_warned_of_returned_passed_on_and_sent_to_wandb(tmp_path, monkeypatch):
    called, sent = [], []
    wandb_run = types.SimpleNamespace(alert=lambda title, text, level: sent.append(title))
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(run=wandb_run))
    run = repro.Recorder(tmp_path, norm="a", lr=1, on_alert=called.append)
    torch.manual_seed(0)
    q, k = torch.randn(2, 2, 2, 16, 8)
    returned = []
    with pytest.warns(UserWarning, match="attention_logit_growth") as warned:
        for step, scale in enumerate([1, 2, 1e3, 1e4], 1):
            with repro.watch(nn.Identity()) as seen:
                F.scaled_dot_product_attention(scale * q, k, k)
            returned.append(run.step(step, 3.0) or run.probe(step, seen))
    assert [alert and alert.step for alert in returned] == [None, None, 3, None]
    assert (called, sent, len(warned)) == ([returned[2]], ["repro: attention_logit_growth"], 1)


def test_a_masked_batch_is_survived_and_lasting_nan_is_not(tmp_path):
    run = attempt(tmp_path, range(1, 60), lambda step: math.nan if step == 30 else spiking(step))
    assert (run.alerts, run.finish(3.0)["verdict"]) == ([], "stable")
    with pytest.warns(UserWarning, match="not finite"):
        run = attempt(tmp_path, range(1, 60), lambda step: math.nan if step > 30 else 3, seed=1)
    assert [(alert.kind, alert.step) for alert in run.alerts] == [("non_finite", 33)]


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))


def record(out_dir, model, optimizers, scaler=None, steps=3):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with repro.Recorder(out_dir, norm="a", lr=1e-2, model=model) as run:
        for step in range(1, steps + 1):
            model.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                loss = model(torch.randn(5, 4)).float().square().mean()
            scaler.scale(loss).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            run.step(step, loss, optimizers)
        run.probe(steps, optimizer=optimizers)
    return run.folder


@pytest.mark.filterwarnings("error:repro.Recorder")
def test_adams_signals_are_those_of_the_step_that_torch_took(tmp_path):
    before, model = small_model(), small_model()
    record(tmp_path / "two", before, [torch.optim.Adam(before.parameters(), 1e-2)], steps=2)
    model = small_model()
    optimizers = [torch.optim.Adam(layer.parameters(), 1e-2) for layer in model]
    folder = record(tmp_path / "three", model, optimizers)
    row, (probe,) = folder.read(METRICS)[-1], folder.read(PROBES)
    moved = {name: p - before.get_parameter(name) for name, p in model.named_parameters()}
    update = torch.cat([step.flatten() for step in moved.values()]) / 1e-2
    assert row["update_rms"] == pytest.approx(update.square().mean().sqrt().item(), rel=1e-4)
    stale = {}
    for index, layer in enumerate(model):
        name, weight = f"{index}.weight", layer.weight
        second = optimizers[index].state[weight]["exp_avg_sq"] / (1 - 0.999**3)
        stale[name] = (weight.grad**2 / second).mean().item()
        relative = (moved[name].norm() / weight.norm()).item()
        assert probe["relative_step"][name] == pytest.approx(relative, rel=1e-4)
    assert probe["matrix_grad_over_v"] == pytest.approx(stale, rel=1e-3)
    assert row["stalest"] == max(stale, key=stale.get)


@pytest.mark.filterwarnings("error:repro.Recorder")
def test_steps_that_a_grad_scaler_skips_have_only_their_loss(tmp_path):
    model = small_model()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-20)
    skipped, *taken = record(tmp_path, model, [torch.optim.AdamW(model.parameters())], scaler).read(
        METRICS
    )
    assert set(skipped) == {"step", "loss", "lr"}
    assert taken[0]["update_rms"] == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("kind", ["muon", "adafactor", "transformers"])
def test_other_optimisers_record_what_they_can(tmp_path, kind):
    from transformers.optimization import Adafactor

    model = small_model()
    weights, biases = [layer.weight for layer in model], [layer.bias for layer in model]
    optimizers = {
        "muon": [torch.optim.Muon(weights), torch.optim.AdamW(biases)],
        "adafactor": [torch.optim.Adafactor(model.parameters())],
        "transformers": [Adafactor(model.parameters())],
    }[kind]
    with nullcontext() if kind == "muon" else pytest.warns(UserWarning, match="not torch's Adam"):
        row = record(tmp_path, model, optimizers).read(METRICS)[-1]
    grads = torch.cat([p.grad.flatten() for p in model.parameters()])
    assert row["grad_rms"] == pytest.approx(grads.square().mean().sqrt().item(), rel=1e-5)
    assert ("update_rms" in row) == (kind == "muon")


def test_fsdp2_records_what_the_plain_model_does(tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"))
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        rows = []
        for shard in (lambda model: model, fully_shard):
            model = shard(small_model())
            folder = record(
                tmp_path / str(len(rows)), model, [torch.optim.Adam(model.parameters())]
            )
            rows.append(folder.read(METRICS)[-1])
    finally:
        torch.distributed.destroy_process_group()
    assert "update_rms" in rows[1]
    assert rows[1] == pytest.approx(rows[0])


def test_a_full_disk_and_a_strange_optimiser_do_not_stop_training(tmp_path, monkeypatch):
    run = repro.Recorder(tmp_path, norm="a", lr=1)
    run.step(1, 3.0)
    (run.folder.path / METRICS).unlink()
    (run.folder.path / METRICS).symlink_to("/dev/full")
    with pytest.warns(UserWarning, match="goes on") as warned:
        for step in (2, 3):
            run.step(step, 3.0, object())
    assert ["optimiser" in str(w.message) for w in warned] == [True, False]


def test_a_jump_after_a_stale_step_is_blamed_on_its_matrix_as_it_happens(tmp_path):
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, betas=(0.9, 0.999))
    run = repro.Recorder(tmp_path, norm="a", lr=1e-3, model=model)
    with pytest.warns(UserWarning, match="optimizer_spike"):
        for step in range(1, 171):
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            if step >= 150:
                model[0].weight.grad.fill_(100)
            optimizer.step()
            run.step(step, 3 + 4 * (step > 155), optimizer)
    (alert,) = run.alerts
    assert (alert.kind, alert.evidence.tensor) == ("loss_jump", "0.weight")


@contextmanager
def full_disk(size=0):
    """Lets no file grow beyond `size` bytes, so that a write across it is torn."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("ignore:.*loss jumped", "ignore:repro.Recorder")
@pytest.mark.parametrize("full", [range(20, 23), range(1, 3), range(31, 34), range(35, 101)])
def test_a_disk_that_is_full_for_a_while_loses_nothing(tmp_path, full):
    expected = attempt(tmp_path / "expected", range(1, 101))
    if full.start == 31:  # just as a restart has lines to set aside
        attempt(tmp_path, range(1, 41))
    with repro.Recorder(tmp_path, norm="a", lr=0.01) as run:
        run.probe(0)
        for step in range(31 if full.start == 31 else 1, 101):
            size = 10 + run.folder.log_state(METRICS)[0] * (full.start != 31)
            with full_disk(size) if step in full else nullcontext():
                run.step(step, spiking(step))
                if step % 50 == 0:
                    run.probe(step)
        assert run.finish(3.0)["verdict"] == run.folder.result().verdict.name == "spiked"
    for log in (METRICS, PROBES):
        assert (run.folder.path / log).read_bytes() == (expected.folder.path / log).read_bytes()
    assert run.folder.header() == expected.folder.header()
    assert len(list(run.folder.path.glob("superseded-*"))) == (full.start == 31)


@pytest.mark.filterwarnings("ignore:.*loss jumped")
def test_a_disk_that_is_full_at_the_end_still_gives_the_verdict_of_all_steps(tmp_path):
    with repro.Recorder(tmp_path, norm="a", lr=0.01) as run:
        with pytest.warns(UserWarning, match="could not store its result"), full_disk():
            for step in range(1, 101):
                run.step(step, spiking(step))
            assert run.finish(3.0)["verdict"] == "spiked"
        assert run.folder.result().status == "unfinished"
    assert (run.folder.result().verdict.name, len(steps_in(run.folder))) == ("spiked", 100)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_the_users_exception_outlives_a_full_disk_and_strict_warnings(tmp_path, error):
    run = repro.Recorder(tmp_path, norm="a", lr=1)
    run.step(1, 5.0)
    with pytest.raises(error), warnings.catch_warnings(action="error"), full_disk(), run:
        raise error


def test_a_log_that_something_else_damaged_gets_no_verdict(tmp_path):
    run = repro.Recorder(tmp_path, norm="a", lr=1)
    for step in range(1, 11):
        run.step(step, 3.0)
    log = run.folder.path / METRICS
    log.write_bytes(log.read_bytes().replace(b'{"step":5', b"\0" * 9))
    with pytest.warns(UserWarning, match="no verdict.*after step 4"):
        assert run.finish(3.0)["verdict"] is None


def test_a_folder_has_one_writer(tmp_path):
    first = repro.Recorder(tmp_path, norm="a", lr=1)
    with pytest.raises(UserError, match="Another Recorder"):
        repro.Recorder(tmp_path, norm="a", lr=1, overwrite=True)
    first.step(1, 5.0)
    code = (
        "import sys, pathlib; from repro.store.run_writer import RunFolder, RunWriter; "
        "RunWriter(RunFolder(pathlib.Path(sys.argv[1]))).lock()"
    )
    other = subprocess.run([sys.executable, "-c", code, first.folder.path], capture_output=True)
    assert b"Another Recorder" in other.stderr
    assert pickle.loads(pickle.dumps(first)).folder == copy.deepcopy(first).folder
    first.step(2, 4.0)
    assert steps_in(first.folder) == [1, 2]


def test_a_recorder_that_is_dropped_frees_its_folder(tmp_path):
    repro.Recorder(tmp_path, norm="a", lr=0.01)
    assert steps_in(attempt(tmp_path, range(1, 3)).folder) == [1, 2]


def test_a_roll_back_in_one_process_takes_the_folder_over(tmp_path):
    with repro.Recorder(tmp_path, norm="a", lr=1) as first:
        for step in (1, 2, 3):
            first.step(step, 5.0)
        second = repro.Recorder(tmp_path, norm="a", lr=1)
        with pytest.warns(UserWarning, match="after step 1"):
            second.step(2, 4.0)
        with pytest.raises(UserError, match="taken over"):
            first.step(4, 5.0)
        second.finish(4.0)
    assert [row["loss"] for row in second.folder.read(METRICS)] == [5.0, 4.0]
    assert second.folder.result().final_loss == 4.0


@pytest.mark.parametrize(("option", "step"), [("reopen", 11), ("overwrite", 1)])
def test_a_result_is_never_deleted(tmp_path, option, step):
    run = attempt(tmp_path, range(1, 11))
    run.finish(2.345)

    def files():
        return {path: path.read_bytes() for path in run.folder.path.glob("[!.]*")}

    before, again = files(), {"norm": "a", "lr": 0.01, option: True}
    with pytest.raises(KeyError), repro.Recorder(tmp_path, **again) as second:
        second.probe(0, logits=torch.ones(2, 3))
        raise KeyError
    assert files() == before
    with pytest.raises(KeyError), repro.Recorder(tmp_path, **again) as third:
        third.step(step, 3.0)
        raise KeyError
    aside = RunFolder(run.folder.path / "superseded-1")
    assert (run.folder.result().status, aside.result().final_loss) == ("failed", 2.345)
    assert len(steps_in(run.folder) + steps_in(aside)) == 11


class Kind(enum.StrEnum):
    COSINE = "cosine"


def test_settings_take_ordinary_values_and_name_the_folder_as_their_plain_forms_do(tmp_path):
    pairs = [
        (np.int64(8), 8), (np.float32(0.1), 0.1), (np.float64(0.3), 0.3), (np.bool_(True), True),
        (np.str_("a"), "a"), (np.eye(1), [[1.0]]), (torch.tensor([0.1], requires_grad=True), [0.1]),
        (torch.tensor(2, dtype=torch.bfloat16), 2.0), (torch.bfloat16, "torch.bfloat16"),
        (torch.device("cpu"), "cpu"), (Path("data"), "data"), (Kind.COSINE, "cosine"),
        ({"b", "a"}, ["a", "b"]), (argparse.Namespace(n=np.int8(1)), {"n": 1}),
        (torch.optim.SGD, "torch.optim.sgd.SGD"),
        # These were always accepted, and hashed as they are.
        *((same, same) for same in [(0.9, 0.95), {2: "a", 10: "b"}, None, 50.0, {"x": {"y": 1}}]),
    ]  # fmt: skip
    given, plain = ({f"k{i}": pair[side] for i, pair in enumerate(pairs)} for side in (0, 1))
    baselines = {"unigram_loss": torch.tensor(3.3), "bigram_loss": np.float32(2.5)}
    run = attempt(tmp_path, range(1, 3), settings=given, **baselines)
    assert run.folder.path.name == folder_name(
        plain | {"norm.name": "a", "optim.lr": 0.01, "seed": 0}
    )
    assert run.folder.header().facts.unigram_loss == 3.3
    assert run.finish(2.0)["verdict"] == repro.load_runs(tmp_path).runs.verdict[0]
    with pytest.raises(UserError, match="another folder in each process"):
        repro.Recorder(tmp_path, norm="a", lr=1, settings={"schedule": lambda step: 1})


class Doubled(torch.optim.Adam):
    def step(self):
        for _ in range(2):
            super().step()


class Renamed(torch.optim.AdamW):
    pass


@pytest.mark.filterwarnings("ignore:repro.Recorder")
@pytest.mark.parametrize(
    ("kind", "options", "is_known"),
    [
        (torch.optim.Adam, {"amsgrad": True, "betas": (0.5, 0.5)}, True),
        (torch.optim.Adam, {"weight_decay": 0.5, "maximize": True}, True),
        (Renamed, {"weight_decay": 0, "fused": True}, True),
        (torch.optim.NAdam, {}, False),
        (torch.optim.RAdam, {}, False),
        (Doubled, {}, False),
    ],
)
def test_the_update_rms_is_how_far_the_weights_moved_or_is_left_out(
    tmp_path, kind, options, is_known
):
    weight = torch.zeros(8, 8, requires_grad=True)
    optimizer = kind([weight], 0.1, **options)
    with repro.Recorder(tmp_path, norm="a", lr=0.1) as run:
        for step in range(1, 5):
            weight.grad, before = torch.randn(8, 8) / step**2, weight.detach().clone()
            optimizer.step()
            run.step(step, 1.0, optimizer)
    moved = (weight - before).square().mean().sqrt().item() / 0.1
    recorded = run.folder.read(METRICS)[-1].get("update_rms")
    assert recorded == (pytest.approx(moved, rel=1e-4) if is_known else None)
