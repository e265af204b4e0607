"""Schedules, LR factors and guards, against `transformers`, `torch.optim` and plain loops."""

import math
from dataclasses import replace

import pytest
import torch
import transformers
from helpers import tiny_config
from stacks import MemoryLog, run

from repro import Schedule, UpdateRule
from repro.data.batches import training_batch
from repro.model.build import build_model
from repro.sweep.assembly import make_stack
from repro.training.loop import train
from repro.training.schedule import learning_rate
from studies.peers import olmo_alarms, zclip_alarms

STEPS = 80
# Two steps of a gradient 30 times too large, once the skipping rule has enough history.
SPIKY = (
    f"train.steps={STEPS}", "model.depth=1", "optim.clip=null", "optim.beta2=0.999",
    "optim=adamw_coupled", "plant.grad_spike=30", "plant.grad_spike_at=0.85",
    "plant.grad_spike_steps=2",
)  # fmt: skip
SWITCHES = (
    "optim.skip_steps=true", "optim.zclip=true", "optim.update_clip=true",
    "optim.embedding_lr_factor=3 optim.head_lr_factor=0.1", "optim.schedule=wsd",
)  # fmt: skip


@pytest.mark.parametrize(
    ("schedule", "name", "options"),
    [
        ("linear", "linear", {}),
        ("constant", "constant_with_warmup", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 40, "decay_type": "linear"}),
    ],
)
def test_schedules_match_transformers(schedule, name, options):
    config = tiny_config(f"optim.schedule={schedule}", "train.steps=200", "optim.min_lr=0")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=config.optim.lr)
    theirs = transformers.get_scheduler(name, optimizer, 10, 200, options)
    for step in range(1, 201):
        optimizer.step(), theirs.step()
        assert learning_rate(config, step) == pytest.approx(theirs.get_last_lr()[0])


def zclip_limit(norms):
    """The paper's reciprocal form, replayed over all the norms so far."""
    if len(norms) <= 25:
        return math.inf
    variance, mean = (x.item() for x in torch.var_mean(torch.tensor(norms[:25]), correction=0))
    for norm in norms[25:]:
        z = (norm - mean) / (variance**0.5 + 1e-6)
        limit = mean + 2.5**2 / z * variance**0.5 if z > 2.5 else math.inf
        mean = 0.97 * mean + 0.03 * min(norm, limit)
        variance = 0.97 * variance + 0.03 * (min(norm, limit) - mean) ** 2
    return limit


def plain_loop(config, corpus):
    """torch's AdamW with a group for each tensor, and the guard as an `if`."""
    optim, model = config.optim, build_model(config, corpus.vocab_size)
    model.initialise(0)
    named = dict(model.named_parameters())
    groups = [{"params": [weight]} for weight in named.values()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.999), weight_decay=0.1)
    factors = {"embedding": optim.embedding_lr_factor, "head.weight": optim.head_lr_factor}
    losses, norms = [], []
    for step in range(1, STEPS + 1):
        windows = torch.from_numpy(training_batch(corpus.train, 0, step, 4, 16))
        logits = model.head(model(windows[:, :-1])[0])
        loss = torch.nn.functional.cross_entropy(logits.mT, windows[:, 1:])
        model.zero_grad()
        objective = loss + 1e-4 * logits.logsumexp(-1).square().mean()
        (objective * (30 if step in (69, 70) else 1)).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.get_total_norm([w.grad for w in named.values()]).item())
        if optim.skip_steps and step - 1 in olmo_alarms(losses, norms):
            continue
        if optim.zclip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), zclip_limit(norms))
        for (name, weight), group in zip(named.items(), optimizer.param_groups, strict=True):
            group["lr"] = learning_rate(config, step) * factors.get(name, 1)
            if optim.update_clip:
                v = 0.999 * optimizer.state[weight].get("exp_avg_sq", 0) + 0.001 * weight.grad**2
                ratio = weight.grad**2 / (v / (1 - 0.999**step)).clamp(min=1e-16)
                group["lr"] /= max(1, ratio.mean().sqrt().item())
        optimizer.step()
    return named


@pytest.fixture(scope="module")
def mixed(corpus):
    """One stack, in which each run has one of the switches, and the last has none."""
    configs = [tiny_config(*SPIKY, *switch.split()) for switch in (*SWITCHES, "")]
    stack = make_stack(configs, corpus)
    return stack, run(configs, corpus)


@pytest.mark.parametrize("index", range(len(SWITCHES)), ids=SWITCHES)
def test_each_switch_matches_a_plain_loop_and_acts_on_its_own_run_alone(corpus, mixed, index):
    stack, logs = mixed
    ours, without = (torch.from_numpy(logs[i].arrays["params"]) for i in (index, -1))
    expected = stack.layout.flatten(plain_loop(stack.configs[index], corpus))
    assert (ours - expected).abs().max() < 2e-5
    assert (ours - without).abs().max() > 5e-4


def test_the_log_shows_the_steps_on_which_a_guard_acted(mixed):
    skipping, clipping, *_, plain = (log.rows for log in mixed[1])
    assert 69 in [row["step"] for row in skipping if row["skipped"]]
    alarms = zclip_alarms([row["grad_norm"] for row in clipping])
    assert [row["step"] - 1 for row in clipping if row["z_clipped"]] == alarms != []
    assert "skipped" not in plain[0]


def test_guards_resume_from_a_checkpoint_in_another_stack(corpus, mixed):
    stack, logs = mixed
    first = make_stack(stack.configs, corpus)
    for _ in range(69):
        first.train_step()
    second, resumed = make_stack(stack.configs[:2], corpus), [MemoryLog(), MemoryLog()]
    second.restore(69, [first.export(0), first.export(1)])
    train(second, resumed, lambda: False)
    assert [log.rows for log in resumed] == [log.rows[69:] for log in logs[:2]]


def test_validation_during_training_changes_nothing(corpus):
    (plain,), (checked,) = (run([tiny_config(*o)], corpus) for o in ([], ["train.eval_every=4"]))
    validated = {row["step"]: row.pop("val_loss") for row in checked.rows if "val_loss" in row}
    assert checked.rows == plain.rows
    assert list(validated) == [4, 8, 12]
    assert validated[4] > validated[8] > validated[12] == plain.final_loss


def test_mup_with_muon_keeps_a_steps_spectral_norm_at_any_width(corpus):
    def spectral_step(width, *overrides):
        config = tiny_config("optim=muon", "model.depth=1", f"model.width={width}", *overrides)
        stack = make_stack([replace(config, optim=replace(config.optim, weight_decay=0))], corpus)
        before = stack.weights()["blocks.0.up.weight"][0].clone()
        stack.train_step()
        return torch.linalg.matrix_norm(stack.weights()["blocks.0.up.weight"][0] - before, 2)

    base = spectral_step(16)
    assert spectral_step(144) / base == pytest.approx(3, rel=0.15)
    assert spectral_step(144, "optim.mup_base_width=16") / base == pytest.approx(1, rel=0.15)


class Halved(Schedule):
    def level(self, step, steps, warmup):
        return 0.5


class Sign(UpdateRule):
    def direction(self, grad, first_moment, adam):
        return first_moment.sign()


def test_a_new_schedule_or_optimiser_is_one_class(corpus):
    config = tiny_config(
        "optim.schedule=test_recipes.Halved", "optim.name=test_recipes.Sign", "optim.lr=0.02",
        "optim.min_lr=0", "optim.weight_decay=0",
    )  # fmt: skip
    stack = make_stack([config] * 2, corpus)
    stack.train_step()
    before = stack.weights()["blocks.0.up.weight"].clone()
    stack.train_step()
    moved = (stack.weights()["blocks.0.up.weight"] - before).abs()
    torch.testing.assert_close(moved, torch.full_like(moved, 0.01))
