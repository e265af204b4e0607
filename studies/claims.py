"""The test of each claim, fixed before the runs that it judges were read.

A difference counts if its 95% t interval excludes zero.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from repro.analysis.runs import Run
from repro.curves.curve import Curve, Estimate
from repro.curves.study import Study
from repro.curves.trends import best_point
from repro.errors import UserError
from repro.forecast.early_logit import early_logit, forecast
from repro.store.outcome import DEGRADED, DIVERGED
from repro.store.records import Record
from repro.text import size_label
from studies.benchmark_tables import overheads
from studies.natural_failures import HARM_NATS, largest_rise
from studies.sweeps import HEADLINE

REPRODUCED, NOT_REPRODUCED, INCONCLUSIVE = (
    "reproduced",
    "not reproduced",
    "inconclusive at this scale",
)
FEWEST_SEEDS = 3

Finding = tuple[str, str]
"""The outcome, and our figures in words."""
Test = Callable[..., Finding]

DRIFT = "claim03_output_drift"
# Two losses within this many nats of each other count as the same.
SAME_LOSS = 0.05


def within(estimate: Estimate, low: float = -math.inf, high: float = math.inf) -> str:
    if estimate.interval is None:
        return INCONCLUSIVE
    if low < estimate.interval[0] and estimate.interval[1] < high:
        return REPRODUCED
    outside = estimate.interval[1] < low or estimate.interval[0] > high
    return NOT_REPRODUCED if outside else INCONCLUSIVE


def holds(condition: bool) -> str:
    return REPRODUCED if condition else NOT_REPRODUCED


def all_of(*outcomes: str) -> str:
    return next((o for o in (NOT_REPRODUCED, INCONCLUSIVE) if o in outcomes), REPRODUCED)


def with_seeds(outcome: str, seeds: int) -> str:
    return INCONCLUSIVE if outcome == REPRODUCED and seeds < FEWEST_SEEDS else outcome


def paired(first: Iterable[float], second: Iterable[float]) -> Estimate:
    return Estimate.of([a - b for a, b in zip(first, second, strict=True)])


@dataclass(frozen=True)
class Claim:
    number: int
    is_the_papers: bool
    sweeps: tuple[str, ...]
    """The test takes a study of each or, if there are none, the benchmark's variant timings."""
    statement: str
    rule: str
    test: Test


CLAIMS: list[Claim] = []


def claim(
    sweeps: list[str], statement: str, rule: str, is_the_papers: bool = True
) -> Callable[[Test], Test]:
    def register(test: Test) -> Test:
        CLAIMS.append(Claim(len(CLAIMS) + 1, is_the_papers, tuple(sweeps), statement, rule, test))
        return test

    return register


def pick(curves: Iterable[Curve], **wanted: Any) -> Curve:
    """The one curve with these settings, each named by the last part of its key."""

    def matches(curve: Curve) -> bool:
        settings = {key.rpartition(".")[2]: v for key, v in curve.runs[0].settings.items()}
        settings["norm"] = curve.labels["norm"]
        return all(settings[key] == value for key, value in wanted.items())

    (found,) = filter(matches, curves)
    return found


def probes(run: Run) -> list[Record]:
    assert run.logs is not None
    return list(run.logs.probes)


def log_usable_lrs(curve: Curve) -> list[float]:
    return [math.log(own.edge.lr) if own.edge else math.nan for own in curve.seed_curves.values()]


def as_ratio(logs: Estimate) -> str:
    spread = " to ".join(f"{math.exp(end):.2g}" for end in logs.interval or ())
    return f"{math.exp(logs.mean):.2g} times ({spread})"


def lower_sensitivity(
    better: Curve, worse: Curve, grids: Sequence[list[float] | None] = (None, None)
) -> Finding:
    ours, theirs = (
        [*curve.sensitivities(lrs).values()]
        for curve, lrs in zip((better, worse), grids, strict=True)
    )
    difference = paired(ours, theirs)
    figures = f"sensitivity {Estimate.of(ours):.3f} against {Estimate.of(theirs):.3f}"
    return within(difference, high=0), f"{figures}, a difference of {difference:+.3f}"


@claim(
    ["claim01_size"],
    "Without QK-norm the LR that fails falls with size. QK-norm lowers sensitivity, and the curves "
    "coincide below a critical LR.",
    "The largest size's usable LR is below the smallest's; layernorm has the lower sensitivity at "
    "every size; and the curves lie within 0.05 nats at the two lowest LRs.",
)
def size(study: Study) -> Finding:
    pairs = [[pick(p.curves, norm=n) for n in ("layernorm", "none")] for p in study.panels]
    small, large = pairs[0][1], pairs[-1][1]
    fall = paired(*(log_usable_lrs(c) for c in (large, small)))
    changes = [paired(*(c.sensitivities().values() for c in pair)) for pair in pairs]
    gap = max(abs(fmean(a.points[lr]) - fmean(b.points[lr])) for a, b in pairs for lr in a.lrs[:2])
    outcome = all_of(
        within(fall, high=0), *(within(c, high=0) for c in changes), holds(gap < SAME_LOSS)
    )
    return outcome, (
        f"the largest size's usable LR is {as_ratio(fall)} the smallest's; layernorm changes "
        f"sensitivity by {', '.join(f'{c:+.3f}' for c in changes)}; the largest gap at low LRs is "
        f"{gap:.3f}"
    )


@claim(
    ["claim02_logit_source"],
    "Logits grow through the norms of q and k, not their alignment.",
    "In the head with the largest final logit, the norms account for over 80% of its growth in "
    "logs.",
)
def logit_source(study: Study) -> Finding:
    shares = []
    for run in study.runs:
        first, *_middle, last = probes(run)
        head = np.argmax(last["max_logit"])
        growth = {
            key: math.log(np.ravel(last[key])[head] / np.ravel(first[key])[head])
            for key in ("q_norm", "k_norm", "max_logit")
        }
        shares.append((growth["q_norm"] + growth["k_norm"]) / growth["max_logit"])
    share = Estimate.of(shares)
    return within(share, low=0.8), f"the norms' share is {share:.2f}"


@claim(
    [DRIFT],
    "Without z-loss and weight decay, output logits drift and the loss suffers. z-loss cures it.",
    f"Without z-loss the RMS of log Z ends over twice as high, and the loss over {SAME_LOSS} nats "
    "higher.",
)
def output_drift(study: Study) -> Finding:
    bare, held = (pick(study.curves, z_loss=z) for z in (0, 1e-4))
    sizes = [[probes(run)[-1]["log_z_rms"] for run in curve.runs] for curve in (bare, held)]
    growth = paired(*(map(math.log, each) for each in sizes))
    harm = paired(*(curve.points[curve.lrs[0]] for curve in (bare, held)))
    return all_of(within(growth, low=math.log(2)), within(harm, low=SAME_LOSS)), (
        f"without z-loss the RMS of log Z ends at {fmean(sizes[0]):.1f}, {as_ratio(growth)} that "
        f"with it, and the loss changes by {harm:+.3f}"
    )


@claim(
    ["claim04_warmup"],
    "A longer warm-up lowers sensitivity.",
    "With layernorm, a warm-up of 25% of the steps has a lower sensitivity than one of 5%.",
)
def warmup(study: Study) -> Finding:
    return lower_sensitivity(pick(study.curves, warmup=0.25), pick(study.curves, warmup=0.05))


@claim(
    ["claim05_decay"],
    "Independent weight decay gives lower sensitivity than coupled decay.",
    "With layernorm, independent decay of 1e-4 on LRs 3e-4 to 3e-1 has a lower sensitivity than "
    "coupled decay of 0.1 on the better of that grid and 1e-4 to 1e-1.",
)
def decay(study: Study) -> Finding:
    independent, coupled = (pick(study.curves, decay=d) for d in ("independent", "coupled"))
    lower, usual = coupled.lrs[:-1], coupled.lrs[1:]
    better = min(lower, usual, key=lambda lrs: fmean(coupled.sensitivities(lrs).values()))
    outcome, figures = lower_sensitivity(independent, coupled, (usual, better))
    return outcome, f"{figures}; coupled decay's grid is {better[0]:g} to {better[-1]:g}"


@claim(
    ["claim06_depth"],
    "Depth raises sensitivity faster than width.",
    "With layernorm and a fixed head dimension, a model made four times as large by width has a "
    "lower sensitivity than one made so by depth.",
)
def depth(study: Study) -> Finding:
    outcome, figures = lower_sensitivity(pick(study.curves, width=64), pick(study.curves, depth=8))
    start = pick(study.curves, width=32, depth=2).sensitivity
    return outcome, f"wide against deep: {figures}; both grew from a model with {start:.3f}"


@claim(
    ["claim07_mup"],
    "muParam holds the best LR still across widths, and does not replace QK-norm.",
    "With layernorm and a fixed head dimension, a fourfold width lowers the best LR without "
    "muParam (else inconclusive), and moves it by less than a factor of 2 with it. Under muParam, "
    "layernorm still lowers the wide model's sensitivity.",
)
def mup(study: Study) -> Finding:
    def curve(width: int, base: int | None, norm: str = "layernorm") -> Curve:
        return pick(study.curves, width=width, mup_base_width=base, norm=norm)

    def log_best_lrs(of: Curve) -> list[float]:
        return [best_point(seed).log for seed in of.seed_curves.values()]

    plain, scaled = (
        paired(*(log_best_lrs(curve(width, base)) for width in (128, 32))) for base in (None, 32)
    )
    gain, figures = lower_sensitivity(curve(128, 32), curve(128, 32, "none"))
    moves = REPRODUCED if within(plain, high=0) == REPRODUCED else INCONCLUSIVE
    return all_of(moves, within(scaled, -math.log(2), math.log(2)), gain), (
        f"from width 32 to 128 the best LR changes {as_ratio(plain)}, and with muParam "
        f"{as_ratio(scaled)}; under muParam, layernorm against none: {figures}"
    )


@claim(
    ["claim08_per_head"],
    "A LayerNorm of each head's queries and keys does better than one over all heads.",
    "layernorm has a lower loss than layernorm_full, averaged over the LR grid.",
)
def per_head(study: Study) -> Finding:
    pair = [pick(study.curves, norm=n) for n in ("layernorm", "layernorm_full")]
    difference = paired(*(map(fmean, curve.whole_seeds.values()) for curve in pair))
    best = paired(*(map(min, curve.whole_seeds.values()) for curve in pair))
    return within(difference, high=0), (
        f"the mean loss differs by {difference:+.3f}, and the best loss by {best:+.3f}"
    )


@claim(
    ["claim09_forecast"],
    "A quadratic fit of block 0's early max logit predicts which larger model diverges; all runs "
    "above 1e4 did.",
    "The safe LR predicted for the 2.4M model is within a factor of 2 of its largest usable LR, "
    "and every run with an early logit above 1e4 diverged or degraded (if there is none, that is "
    "inconclusive).",
)
def forecasting(study: Study) -> Finding:
    *smaller, large = sorted(study.curves, key=lambda curve: curve.size or 0)
    try:
        predicted = forecast(smaller, large.size or 0)
    except UserError as refusal:
        return INCONCLUSIVE, f"the fit was refused: {refusal}"
    real = log_usable_lrs(large)
    error = Estimate.of([math.log(predicted.safe_lr.value) - each for each in real])
    above = [run for run in study.runs if early_logit(run) > 1e4]
    failed = sum(r.has_verdict(DIVERGED, DEGRADED) for r in above)
    close = within(error, -math.log(2), math.log(2))
    return all_of(close, holds(failed == len(above)) if above else INCONCLUSIVE), (
        f"the prediction, {predicted.safe_lr}, is {as_ratio(error)} the real LR; {failed} of the "
        f"{len(above)} runs above 1e4 failed"
    )


@claim(
    ["claim10_kappa"],
    "Forcing large logits hurts near kappa 1e3, and at 1e4 is worse than a bigram model.",
    "Kappa 1e3 ends above kappa 10, and kappa 1e4 ends above the bigram loss.",
)
def kappa(study: Study) -> Finding:
    loss = {k: next(iter(pick(study.curves, kappa=k).points.values())) for k in (10, 1e3, 1e4)}
    bigram = study.runs[0].facts.bigram_loss or math.nan
    outcome = all_of(
        within(paired(loss[1e3], loss[10]), low=0), within(Estimate.of(loss[1e4]), low=bigram)
    )
    ends = ", ".join(f"{Estimate.of(each):.3f} at kappa {k:g}" for k, each in loss.items())
    return outcome, f"the loss is {ends}; a bigram model has {bigram:.3f}"


@claim(
    ["claim11_epsilon"],
    "Gradient RMS falls with size and LR toward eps; a smaller eps then helps and a larger one "
    "hurts.",
    "The lowest layer's final gradient RMS falls with both. If it stays above 100 eps the rest is "
    "inconclusive; otherwise 1e-15 must beat 1e-8, and 1e-8 beat 1e-6.",
)
def epsilon(study: Study) -> Finding:
    small, large = (pick(panel.curves, eps=1e-8) for panel in (study.panels[0], study.panels[-1]))
    low, high = large.lrs[0], large.lrs[-1]

    def log_gradient(curve: Curve, lr: float) -> list[float]:
        return [math.log(min(probes(run)[-1]["grad_rms"])) for run in curve.runs if run.lr == lr]

    by_size = paired(log_gradient(large, high), log_gradient(small, high))
    by_lr = paired(log_gradient(large, high), log_gradient(large, low))
    lowest = math.exp(min(log_gradient(large, high)))
    loss = [pick(study.panels[-1].curves, eps=eps).points[high] for eps in (1e-15, 1e-8, 1e-6)]
    effect = all_of(within(paired(*loss[:2]), high=0), within(paired(*loss[1:]), high=0))
    outcome = all_of(
        within(by_size, high=0), within(by_lr, high=0), effect if lowest < 1e-6 else INCONCLUSIVE
    )
    return outcome, (
        f"gradient RMS changes {as_ratio(by_size)} with size and {as_ratio(by_lr)} with LR, to "
        f"{lowest:.1e} at the lowest; eps 1e-15, 1e-8 and 1e-6 give "
        f"{', '.join(f'{fmean(x):.3f}' for x in loss)}"
    )


@claim(
    ["claim12_usable_range"],
    "QK-norm widens the usable LR range about tenfold, and moves the threshold rather than the "
    "optimum.",
    "The largest usable LR grows 3 to 30 times, and the best LR moves by at most one grid step.",
    is_the_papers=False,
)
def usable_range(study: Study) -> Finding:
    (panel,) = study.panels
    normed, bare = (pick(panel.curves, norm=name) for name in ("layernorm", "none"))
    gain = paired(*(log_usable_lrs(curve) for curve in (normed, bare)))
    steps = abs(normed.lrs.index(normed.best_lr or 0) - bare.lrs.index(bare.best_lr or 0))
    return all_of(within(gain, math.log(3), math.log(30)), holds(steps <= 1)), (
        f"at {size_label(panel.size or 0)} the usable LR grows {as_ratio(gain)}; the best LR goes "
        f"from {bare.best_lr} to {normed.best_lr}"
    )


@claim(
    [],
    "QK-norm costs 3-5% of a step when unfused, and less when fused.",
    "In the benchmark, layernorm's eager cost lies between 3% and 5%, and its compiled cost is "
    "lower.",
    is_the_papers=False,
)
def cost(rounds: Record) -> Finding:
    eager, fused = (overheads(rounds, mode, "layernorm") for mode in ("eager", "compiled"))
    outcome = all_of(within(Estimate.of(eager), 3, 5), within(paired(fused, eager), high=0))
    return (
        outcome,
        f"on a CPU at 0.1M it costs {Estimate.of(eager):.1f}% eager and {Estimate.of(fused):.1f}% "
        "compiled",
    )


@claim(
    ["natural_spikes norm=none,layernorm", DRIFT],
    "QK-norm does nothing for output-logit drift or optimiser spikes.",
    f"Of the seeds whose loss rises by over {HARM_NATS} nats by itself without a norm (fewer than "
    f"{FEWEST_SEEDS} is inconclusive), at least 80% still do with layernorm; and the runs of claim "
    "3, which have layernorm, fail by drift (else inconclusive).",
    is_the_papers=False,
)
def other_causes(spikes: Study, drift: Study) -> Finding:
    bare, normed = (
        {run.seed for run in pick(spikes.curves, norm=norm).runs if largest_rise(run) > HARM_NATS}
        for norm in ("none", "layernorm")
    )
    kept = len(bare & normed)
    stay = holds(kept >= 0.8 * len(bare)) if len(bare) >= FEWEST_SEEDS else INCONCLUSIVE
    harmed, _ = output_drift(drift)
    # Where drift harms no run, there is nothing for QK-norm to cure.
    return all_of(stay, REPRODUCED if harmed == REPRODUCED else INCONCLUSIVE), (
        f"{len(bare)} seeds spike without a norm, and {kept} of them with layernorm, of "
        f"{len(normed)} in all; {'the' if harmed == REPRODUCED else 'no'} drift under layernorm "
        "was shown to harm the loss"
    )


@claim(
    [HEADLINE],
    "Sensitivity rises with size, with and without QK-norm.",
    "For none and for layernorm, the largest size with three seeds is more sensitive than the "
    "smallest.",
)
def sensitivity_rises(study: Study) -> Finding:
    small, large = study.panels[0], study.panels[-1]
    rises = {
        norm: paired(*(pick(p.curves, norm=norm).sensitivities().values() for p in (large, small)))
        for norm in ("none", "layernorm")
    }
    changes = " and ".join(f"{rise:+.3f} with {norm}" for norm, rise in rises.items())
    return all_of(*(within(rise, low=0) for rise in rises.values())), (
        f"from {size_label(small.size or 0)} to {size_label(large.size or 0)} it changes by "
        f"{changes}"
    )
