import math
import sys
import types
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from helpers import results
from torch import nn

import repro
from repro.errors import UserError
from repro.store.run_folder import METRICS, PROBES, RunFolder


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
    (folder.path / "wandb_ids.json").touch()
    with pytest.warns(UserWarning, match="superseded-1"):
        run = attempt(tmp_path, range(start, 121), lambda step: 3.0)
    assert (steps_in(folder), steps_in(folder, PROBES)) == (list(range(1, 121)), [0, 50, 100])
    assert run.result["init_loss"] == init_loss
    replaced = RunFolder(folder.path / "superseded-1").read(METRICS)
    assert [row["loss"] for row in replaced] == pytest.approx(list(map(spiking, range(start, 101))))
    assert not (folder.path / "wandb_ids.json").exists()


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
    assert set(skipped) == {"step", "loss"}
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
    with nullcontext() if kind == "muon" else pytest.warns(UserWarning, match="no Adam state"):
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
