import math
from dataclasses import replace

import pytest
import reference
import torch
from helpers import NORMS, tiny_config
from stacks import first_hyper, run, weights_of, with_lr

from repro.curves.frames import load_runs
from repro.data.batches import training_batch, validation_windows
from repro.store.checkpoint import read_weights
from repro.sweep.assembly import make_stack
from repro.sweep.local import LocalRunner
from repro.training.step import Stack


@pytest.mark.parametrize(
    "overrides", [f"norm={n}" for n in NORMS if n != "kappa"] + ["optim=muon", "loss.center=true"]
)
def test_a_stacked_run_equals_the_same_run_alone(corpus, overrides):
    config = tiny_config(overrides)
    neighbours = [replace(with_lr(config, 0.3), seed=1), with_lr(config, 1e-4)]
    (alone,), (_, stacked, _) = (
        run([config], corpus),
        run([neighbours[0], config, neighbours[1]], corpus),
    )
    assert [row["loss"] for row in stacked.rows] == pytest.approx(
        [r["loss"] for r in alone.rows], 1e-5
    )
    assert stacked.final_loss == pytest.approx(alone.final_loss, rel=1e-5)
    assert stacked.final_loss < stacked.init_loss


@pytest.mark.parametrize("norm", ["layernorm", "sigma_reparam", "qk_clip"])
def test_probes_leave_training_bit_identical(corpus, norm):
    (on,) = run([tiny_config(f"norm={norm}", "probe.every=1")], corpus)
    (off,) = run([tiny_config(f"norm={norm}", "probe.enabled=false")], corpus)
    assert (len(on.probes), len(off.probes)) == (13, 0)
    assert (on.rows, on.final_loss) == (off.rows, off.final_loss)
    assert (on.arrays["params"] == off.arrays["params"]).all()


def test_a_non_finite_run_ends_there_and_leaves_its_neighbours_bit_identical(corpus):
    config = tiny_config("norm=rmsnorm", "train.steps=25", "optim.warmup=0")
    doomed = replace(config, plant=replace(config.plant, grad_spike=1e39, grad_spike_at=0.12))
    with pytest.warns(RuntimeWarning, match="overflow"):
        dead, first, _ = run([doomed, config, with_lr(config, 1e-2)], corpus)
    _, expected, _ = run([config, config, with_lr(config, 1e-2)], corpus)
    assert (first.rows, first.probes, first.final_loss) == (
        expected.rows, expected.probes, expected.final_loss,
    )  # fmt: skip
    assert math.isnan(dead.final_loss)
    assert dead.rows[-1]["step"] == dead.probes[-1]["step"] == 4
    assert math.isfinite(dead.probes[-1]["max_logit"][0][0])


def test_accumulation_changes_only_rounding(corpus):
    (whole,), (split,) = (run([tiny_config(f"train.accumulation={n}")], corpus) for n in (1, 4))
    assert split.init_loss == pytest.approx(whole.init_loss, rel=1e-6)
    for key in ("loss", "grad_norm"):
        assert [r[key] for r in split.rows] == pytest.approx([r[key] for r in whole.rows], rel=1e-4)


def test_bf16_follows_fp32_closely_but_is_not_fp32(corpus):
    (full,), (half,) = (
        run([tiny_config(f"train.precision={p}")], corpus) for p in ("fp32", "bf16")
    )
    assert 0 < abs(half.final_loss - full.final_loss) < 0.02
    assert half.probes[0] == full.probes[0]


def test_validation_loss_matches_the_reference_when_the_last_batch_is_padded(corpus):
    config = tiny_config("train.eval_tokens=96", "loss.z_loss=0.5")
    stack = make_stack([config], corpus)
    windows = torch.from_numpy(validation_windows(corpus.val, 6, 16))
    _, expected = reference.objective(weights_of(stack), windows, config)
    assert stack.evaluate() == pytest.approx([expected.item()], rel=1e-6)


def test_qk_clip_scales_just_the_heads_over_tau(corpus):
    plain = make_stack([tiny_config()] * 2, corpus)
    batch = torch.from_numpy(training_batch(corpus.train, 0, 1, 4, 16))
    seen = [reference.logits(weights_of(plain), row[:-1], tiny_config())[1] for row in batch]
    largest = torch.tensor(seen).amax(0)
    tau = round(largest.mean().item(), 3)
    overrides = ("norm=qk_clip", f"norm.tau={tau}", "train.accumulation=2")
    clipped = make_stack([tiny_config(*overrides)] * 2, corpus)
    plain.train_step(), clipped.train_step()
    factors = (tau / largest).clamp(max=1).sqrt().repeat_interleave(8, 1)
    assert factors.min() < 1 == factors.max()
    for name, weight in plain.weights().items():
        if name.endswith((".q.weight", ".k.weight")):
            weight = weight * factors[int(name.split(".")[1]), :, None]
        torch.testing.assert_close(clipped.weights()[name], weight, atol=1e-4, rtol=0)


def test_sigma_reparam_tracks_the_spectral_norm_as_torch_does(corpus):
    stack = make_stack([tiny_config("norm=sigma_reparam", "optim.lr=0.03")] * 2, corpus)
    theirs = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(16, 64, bias=False))
    state, name = theirs.parametrizations.weight, "blocks.1.up"
    state[0]._v.copy_(stack.weights()[f"{name}.right"][1])
    for _ in range(8):
        stack.train_step()
        left, weight, right = (
            stack.weights()[f"{name}.{k}"][1] for k in ("left", "weight", "right")
        )
        state.original.data.copy_(weight)
        torch.testing.assert_close(weight / (left @ weight @ right), theirs.weight)


def test_centering_zeroes_the_mean_output_embedding_and_keeps_the_loss(corpus):
    (plain,) = run([tiny_config("loss.z_loss=0")], corpus)
    (centered,) = run([tiny_config("loss.z_loss=0", "loss.center=true")], corpus)
    assert centered.final_loss == pytest.approx(plain.final_loss, rel=1e-5)
    assert abs(centered.probes[-1]["output_logit_mean"]) < 1e-5
    assert (
        centered.probes[-1]["mean_embedding_norm"]
        < 1e-6
        < 0.01
        < plain.probes[-1]["mean_embedding_norm"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "part"),
    [
        ("arch=gpt2", "_objective"),
        ("arch=llama model.kv_heads=1 probe.each_step=true", "_call_part"),
    ]
    + [(f"norm={norm}", "_call_part") for norm in NORMS],
)
def test_the_loss_traces_as_one_graph(corpus, monkeypatch, overrides, part):
    """A graph break would not fail: it would silently run the stack eagerly."""
    stack = make_stack([tiny_config(*overrides.split(), "model.depth=1")] * 2, corpus)
    expected, eager = stack.evaluate(), getattr(stack, part)
    torch.compiler.reset()
    monkeypatch.setattr(stack, part, torch.compile(eager, fullgraph=True, backend="eager"))
    assert stack.evaluate() == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_a_compiled_stack_equals_an_eager_one(corpus):
    def losses(compiled):
        config = tiny_config("norm=layernorm", "model.depth=3", f"run.compile={compiled}")
        logs = run([config, with_lr(config, 1e-2)], corpus)
        return [[log.init_loss, *(row["loss"] for row in log.rows), log.final_loss] for log in logs]

    counted = torch._dynamo.utils.counters["stats"]
    before = counted["unique_graphs"]
    torch.testing.assert_close(losses(True), losses(False), rtol=1e-5, atol=0)
    losses(True)  # a second stack of the same program compiles nothing
    assert (
        counted["unique_graphs"] - before == 5
    )  # a block, the last norm, the loss, and the update's two


def test_compiled_bf16_matches_the_reference_and_survives_logits_of_a_trillion(corpus):
    config = tiny_config("model.depth=1", "train.precision=bf16", "run.compile=true")
    stack = make_stack([config] * 2, corpus)
    for side in "qk":
        stack.weights()[f"blocks.0.attention.{side}.weight"][1] *= 1e6
    params = stack.params.clone().requires_grad_()
    windows = torch.from_numpy(training_batch(corpus.train, 0, 1, 4, 16))
    objective, losses, _ = stack.forward(
        params, torch.stack([windows] * 2), first_hyper([config] * 2)
    )
    objective.sum().backward()
    assert losses.isfinite().all()
    assert params.grad.isfinite().all()

    weights = {name: weight.requires_grad_() for name, weight in weights_of(stack).items()}
    reference.objective(weights, windows, config)[0].backward()
    for name, grad in stack.layout.views(params.grad[0]).items():
        assert (grad - weights[name].grad).norm() < 0.03 * weights[name].grad.norm(), name


def test_a_new_signal_needs_only_its_key_in_the_step(tmp_path, monkeypatch):
    step = Stack.compute_step
    monkeypatch.setattr(
        Stack, "compute_step", lambda stack: step(stack) | {"size": stack.params.norm(dim=1)}
    )
    (cell,) = LocalRunner().run([tiny_config(f"out_dir={tmp_path}")])
    final = torch.from_numpy(read_weights(cell.folder)["params"]).norm().item()
    assert load_runs(tmp_path).steps["size"].iloc[-1] == pytest.approx(final)
