"""However a curve is printed, it gets the verdict of its bare numbers, or `unclear`."""

import math
import random

import numpy as np

from repro.analysis.verdict import decide
from repro.report.findings import diagnose

KINDS = ("healthy", "healthy", "spike", "blow-up", "late blow-up", "slow climb", "nan", "late nan")
COUNTS = (
    "step {step}", "iter {step}:", "Step {step:05d}/{total}", " iteration {step:8d}/{total:8d} |",
    "global_step={step:,}", "Epoch [{epoch}/9], Step [{inner}/{length}]", "epoch {epoch}",
    "Epoch: [{epoch}][{inner}/{length}]",
    "epoch {epoch:03d}: {inner} / {length} num_updates={step}",
    "Train Epoch: {epoch} [{inner}/{length} (4%)]", "'epoch': {fraction:.2f},", "{inner}/{length}",
    "Training: 45%|██▌  | {step}/{total} [00:10<00:20, 9.1it/s,", "[{epoch}, {inner}]",
)  # fmt: skip
NAMES = ("loss", "Loss", "train_loss", "train/loss", "lm loss", "training loss", "avg_loss")
PAIRS = (
    "{} {}",
    "{}: {}",
    "{}={}",
    "'{}': {}",
    '"{}": "{}"',
    "{} = tensor({})",
    "{}: np.float32({})",
)
DIGITS = ("{:.4f}", "{:.6E}", "{!r}", "{:8.3f}")
METRICS = (
    "stable_rank {x:.1f}", "effective rank {n}", "lr 3.0e-04", "grad_norm: {x:.2f}",
    "loss scale: 65536", "{n}ms/step", "tokens {n}", "best loss 0.0", "number of nan iterations: 0",
    "mem {n}/80GB", "batch 32", "ppl inf", "z_loss {x:.4f}",
)  # fmt: skip
PREFIXES = ("", "2026/01/02 10:00:00,123 | INFO | ", "\x1b[32m", "01/02 10:00:00 - train.py - ")
NOISE = (
    "saving a checkpoint at step {step}", "", "UserWarning: \0\0\0TypedStorage is deprecated",
    "loss improved from 3.1 to 2.9", "overflow: reducing the loss scale to 512", "tokens/s: 51234",
    "val_loss improved from inf to 2.9",
)  # fmt: skip
HEADER = "Namespace(lora_rank=8, z_loss=0.0001, lr=0.0003, max_steps=9000)\nbest_loss = inf"


def curve(rng, kind):
    at = np.arange(rng.randrange(60, 200))
    noise = np.random.default_rng(rng.randrange(2**32)).normal(0, rng.choice([0.01, 0.05]), len(at))
    losses = rng.uniform(1, 4) + rng.uniform(2, 6) * np.exp(-8 * at / len(at)) + noise
    start = len(at) - 4 if "late" in kind else rng.randrange(len(at) // 3, len(at) - 20)
    rise = {
        "healthy": 0, "spike": 3 * (at < start + 6), "blow-up": 5, "nan": math.nan,
        "slow climb": 4 * (at - start) / (len(at) - start),
    }[kind.removeprefix("late ")]  # fmt: skip
    return np.where(at >= start, losses + rise, losses).round(3).tolist()


def printed(rng, stages):
    """Prints the stages one after another, in a format of its own."""
    count, prefix, digits = rng.choice(COUNTS), rng.choice(PREFIXES), rng.choice(DIGITS)
    pair, name, metrics = rng.choice(PAIRS), rng.choice(NAMES), rng.sample(METRICS, 3)
    every, length, before = rng.choice([1, 10, 50]), rng.choice([20, 45]), rng.randrange(3)
    ranks = rng.choice([[""], [""], [""] * 4, ["[rank0]: ", "[rank1]: ", "[rank2]: "]])
    has_validations, has_count = rng.random() < 0.5, "[{epoch}, " not in count
    lines = []
    for losses in stages:
        lines.append(HEADER)
        order = list(range(len(losses)))
        # A return to the start of an epoch shows only where its steps are counted.
        if has_count and count != "epoch {epoch}" and rng.random() < 0.3:
            crash = rng.randrange(length + 1, len(losses))
            order[crash:crash] = range(length * ((crash - 1) // length), crash)
        for at, previous in zip(order, [math.inf, *order], strict=False):
            place = {
                "step": (at + 1) * every, "total": len(losses) * every, "epoch": at // length + 1,
                "inner": (at % length + 1) * every, "length": length * every,
                "fraction": (at + 1) / length,
            }  # fmt: skip
            if count == "{inner}/{length}" and (at % length == 0 or at < previous):
                lines.append(f"Epoch {place['epoch']}/9")
            for rank in rng.sample(ranks, len(ranks)):
                cells = [m.format(x=rng.uniform(0, 50), n=rng.randrange(80)) for m in metrics]
                cells.insert(before, pair.format(name, digits.format(losses[at])))
                lines.append(f"{rank}{prefix}{count.format(**place)} {' | '.join(cells)}")
            if has_validations and at % length == length - 1:
                lines.append(f"{prefix}validation | loss {losses[at] + 0.1:.4f}")
            if rng.random() < 0.1:
                lines.append(rng.choice(NOISE).format(**place))
    return rng.choice(["\n", "\r\n", "\r"]).join(lines), has_count


def trial(seed, path):
    """Returns the verdicts of the bare numbers, and those of the printed log."""
    rng = random.Random(seed)
    stages = [curve(rng, rng.choice(KINDS)) for _ in range(rng.choice([1, 1, 2]))]
    text, has_count = printed(rng, stages)
    path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8", "utf-16"])))
    stages = stages if has_count else [[loss for stage in stages for loss in stage]]
    bare = [decide(enumerate(stage, 1)).name for stage in stages]
    return bare, [(found.verdict or found.so_far).name for found in diagnose(path)]


def test_generated_formats_get_the_verdict_of_their_bare_numbers(tmp_path):
    pairs = []
    for seed in range(200):
        bare, found = trial(seed, tmp_path / "out.log")
        assert len(found) == len(bare), seed
        assert all(got in (right, "unclear") for right, got in zip(bare, found, strict=True)), seed
        pairs += zip(bare, found, strict=True)
    assert {right for right, _ in pairs} >= {"stable", "spiked", "diverged"}
    # `unclear` is no way out.
    assert sum(got == "unclear" for _, got in pairs) < 0.03 * len(pairs)
