"""`optim.name` as any torch.optim.Optimizer."""

import signal
import subprocess
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import REPRO, ROOT, read_strict_json, results, tiny_config
from torch.optim import SGD, Optimizer

import repro
from repro.cli.main import run
from repro.custom.build import make_model
from repro.data.batches import training_batch
from repro.errors import UserError
from repro.sweep.assembly import make_stack
from repro.sweep.cells import make_cells
from repro.sweep.machine import this_machine
from repro.training.schedule import learning_rate
from repro.training.signals import pack

OWN = "optim.name=test_own_optimizer."


class Awkward(Optimizer):
    """Counts on itself, keeps bf16 state, replaces `.data`, needs shapes and may draw noise."""

    def __init__(self, params, lr, noise=0.0, fails_above=1.0):
        super().__init__(params, {"lr": lr})
        self.count, self.noise, self.fails_above = 0, noise, fails_above

    def step(self):
        self.count += 1
        for group in self.param_groups:
            for w in group["params"]:
                size = self.state[w].get("size", torch.ones(w.shape[0], dtype=torch.bfloat16))
                self.state[w]["size"] = size / 2
                rows = (1 + size.float()).view(-1, *[1] * (w.ndim - 1))
                step = 30 * w.grad * rows / self.count + self.noise * torch.randn_like(w)
                w.data = w.data - group["lr"] * step
                if group["lr"] > self.fails_above:
                    w.data.fill_(torch.nan)


def split(model, lr, decay: float = 0.0):
    named = dict(model.named_parameters())
    hidden = [w for name, w in named.items() if name.startswith("blocks") and w.ndim == 2]
    rest = [w for w in named.values() if not any(w is other for other in hidden)]
    return [SGD(hidden, 10 * lr, 0.9), torch.optim.RMSprop(rest, lr, weight_decay=decay)]


def fixed(model, lr):
    return SGD(model.parameters(), 0.1)


class Hidden(SGD):
    def step(self):
        self.steps = getattr(self, "steps", None) or iter(range(1, 1000))
        self.param_groups[0]["lr"] *= next(self.steps)
        super().step()


def train(stack, steps=8):
    return torch.stack([pack(stack.train_step()) for _ in range(steps)], 1)


@pytest.mark.parametrize("recipe", ["optim=adamw_coupled", "optim.qk_lr_factor=0.3"])
def test_torchs_adamw_trains_and_is_measured_as_ours(corpus, recipe):
    ours, torchs = (
        make_stack([tiny_config(recipe, "optim.beta2=0.9", "optim.eps=1e-6", name)], corpus)
        for name in ("optim.name=adamw", "optim.name=torch.optim.AdamW")
    )
    if (
        recipe == "optim=adamw_coupled"
    ):  # torch's decay is then the same, if it is asked to apply it
        own = "optim.name=torch.optim.AdamW +optim.arguments.weight_decay=0.1 optim.eps=1e-6"
        decaying = make_stack(
            [tiny_config(*own.split(), "+optim.arguments.betas=[0.9,0.9]")], corpus
        )
        train(decaying)
    torch.testing.assert_close(train(torchs), train(ours), rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(torchs.params, ours.params, rtol=0, atol=1e-5)
    if recipe == "optim=adamw_coupled":
        torch.testing.assert_close(decaying.params, ours.params, rtol=0, atol=1e-5)
    (found,), (expected,) = torchs.probe(), ours.probe()
    for name in ("update_rms", "grad_over_eps", "matrix_grad_over_v", "relative_step"):
        assert found[name] == pytest.approx(expected[name], rel=1e-3)


@pytest.mark.parametrize(
    ("overrides", "build"),
    [
        ("optim.name=torch.optim.Adafactor", lambda m: [torch.optim.Adafactor(m.parameters(), 1)]),
        (f"{OWN}Awkward optim.weight_decay=0", lambda m: [Awkward(m.parameters(), 1)]),
        (f"{OWN}split +optim.arguments.decay=0.1", lambda m: split(m, 1, 0.1)),
    ],
)
def test_a_stack_matches_a_plain_loop(corpus, overrides, build):
    settings = [*overrides.split(), "loss.z_loss=0", "optim.lr=0.01"]
    settings += ["optim.weight_decay=0"] * ("Adafactor" in overrides)
    config = tiny_config(*settings, "seed=3")
    stack, model = make_stack([tiny_config(*settings), config], corpus), make_model(config, 256)
    model.initialise(3)
    optimizers = build(model)
    peaks = [(group, group["lr"]) for each in optimizers for group in each.param_groups]
    for step in range(1, 7):
        windows = torch.from_numpy(training_batch(corpus.train, 3, step, 4, 16))
        loss = F.cross_entropy((model(windows[:, :-1])[0] @ model.head_weight.T).mT, windows[:, 1:])
        model.zero_grad(), loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        before = model.head_weight.detach().clone()
        for group, peak in peaks:
            group["lr"] = peak * learning_rate(config, step)
        for optimizer in optimizers:
            optimizer.step()
        assert stack.train_step()["loss"][1].item() == pytest.approx(loss.item(), rel=1e-5)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(stack.weights()[name][1], weight.detach(), rtol=0, atol=1e-4)
    probe, after = stack.probe()[1], model.head_weight
    moved = (after - before).norm() / after.norm()
    assert probe["relative_step"]["head.weight"] == pytest.approx(moved.item(), rel=0.01)
    assert "grad_over_eps" not in probe and "matrix_grad_over_v" not in probe


def test_awkward_state_survives_a_checkpoint_and_a_narrower_stack(corpus):
    configs = [tiny_config(f"{OWN}Awkward", "+optim.arguments.noise=1", f"seed={s}") for s in "012"]
    whole, resumed = make_stack(configs, corpus), make_stack(configs[::-2], corpus)
    train(whole, 3)
    resumed.restore(3, [whole.export(run) for run in (2, 0)])
    assert torch.equal(train(resumed, 3), train(whole, 3)[[2, 0]])


def test_an_optimiser_that_goes_non_finite_leaves_its_neighbour_as_it_was(corpus):
    def stack(lr):
        lrs = (f"optim.lr={lr}", "optim.lr=0.01")
        return make_stack([tiny_config(f"{OWN}Awkward", each) for each in lrs], corpus)

    beside_failing, alone = (
        stack(5),
        make_stack([tiny_config(f"{OWN}Awkward", "optim.lr=0.01")], corpus),
    )
    signals = train(beside_failing)
    assert signals[0, 1:, 0].isnan().all()
    assert torch.equal(signals[1], train(stack(0.02))[1])
    torch.testing.assert_close(signals[1], train(alone)[0], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.name=torch.optim.LBFGS", "LBFGS needs a closure"),
        ("optim.name=torch.optim.Rprop", "would ignore the schedule"),
        ("optim.name=torch.nn.Linear", "must be a subclass of torch.optim.Optimizer"),
        ("optim.name=torch.optim.RMSprop +optim.arguments.alpah=1", "mean optim.arguments.alpha"),
        ("optim.name=torch.optim.RMSprop +optim.arguments.alpha=high", "alpha must be a finite"),
        ("optim.name=torch.optim.SGD +optim.arguments.lr=1", "The LR is optim.lr"),
        ("optim.name=torch.optim.SGD optim.beta1=0.5", "optim.beta1 does not reach"),
        ("optim.name=torch.optim.Adam optim.update_clip=true", "optim.update_clip needs"),
        ("optim.name=torch.optim.Adam optim.mup_base_width=8", "optim.mup_base_width has no"),
        (f"{OWN}split +optim.arguments.decay=0.1 optim.weight_decay=0.1", "a second one"),
        (f"{OWN}split optim.qk_lr_factor=2", "optim.qk_lr_factor cannot change"),
        (f"{OWN}fixed", "ignores the LR"),
        (f"{OWN}Hidden", "would not resume"),
        ("+optim.arguments.alpha=0.9", "optim.name=adamw ignores it"),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, message):
    with pytest.raises(UserError, match=message):
        make_cells([tiny_config(*overrides.split())], this_machine())


def test_it_never_enters_a_cuda_graph():
    on_gpu = "run.device=cuda", "run.compile=true"
    assert not tiny_config(*on_gpu, "optim.name=torch.optim.AdamW").tries_graph


@pytest.mark.slow
def test_the_example_runs_and_resumes_to_the_same_losses_after_a_kill(tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    example = ["train", "-m", "--config-dir", str(ROOT / "examples/own_optimizer")]
    example += ["experiment=lion_vs_adamw", "run.workers=1", "run.device=cpu", "train.steps=60"]
    assert run([*example, f"out_dir={whole}"]) == 0
    curves = read_strict_json(whole / "report/summary.json")["curves"]
    assert [curve["best_loss"] < 4 for curve in curves] == [True, True]
    runs, steps, _ = repro.load_runs(whole)
    of_lion = steps[steps.run.isin(runs.run[runs["optim.name"] == "lion.Lion"])]
    assert of_lion.grad_over_v.isna().all()
    assert of_lion[of_lion.step == 30].update_rms.between(0.8, 1.001).all()  # a sign is 1 or 0

    again = [*example, "optim.name=lion.Lion", "run.checkpoint_seconds=0.05", f"out_dir={killed}"]
    with subprocess.Popen([*REPRO, *again]) as process:
        while process.poll() is None and len(list(killed.glob("runs/*/checkpoint-*"))) < 4:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    with np.load(next(killed.glob("runs/*/checkpoint-*")), allow_pickle=False) as stored:
        assert sum(x.nbytes for x in stored.values()) > 1.9 * stored["params"].nbytes
    assert run(again) == 0
    assert len(results(killed)) == 3
    for name, result in results(killed).items():
        logs = [(out / "runs" / name / "metrics.jsonl").read_text() for out in (whole, killed)]
        assert result["provenance"]["resumed_at"] and logs[0] == logs[1]


class Growing(torch.optim.Optimizer):
    """Its own step size starts tiny, as Prodigy's does. It may also decay, under no usual name."""

    def __init__(self, params, lr, shrink=0.0):
        super().__init__(params, {"lr": lr, "size": 4e-6, "shrink": shrink})

    def step(self):
        for group in self.param_groups:
            for w in group["params"]:
                w -= group["lr"] * (group["size"] * w.grad.sign() + group["shrink"] * w)


def test_an_optimiser_that_starts_with_tiny_steps_is_not_said_to_ignore_the_schedule():
    assert make_cells([tiny_config(f"{OWN}Growing", "optim.weight_decay=0")], this_machine())


@pytest.mark.parametrize(
    "runs",
    [
        [f"{OWN}Growing +optim.arguments.shrink=0.1 optim.weight_decay=0"],
        [f"{OWN}split +optim.arguments.decay=0.1 optim.weight_decay=0"],
        [
            f"optim.name=torch.optim.AdamW +optim.arguments.weight_decay=0.1 optim.weight_decay={x}"
            for x in (0, 1e-4)
        ],
    ],
)
def test_no_run_is_labelled_with_a_decay_of_zero_and_decays(runs):
    with pytest.raises(UserError, match="own decay"):
        make_cells([tiny_config(*text.split()) for text in runs], this_machine())
