"""Tests the cure for what fails after QK-norm, as configs/experiment/residual_growth.yaml says."""

from statistics import fmean

from repro.curves.curve import Curve, Estimate
from repro.curves.study import Panel
from repro.text import size_label
from studies.claims import REPRODUCED, all_of, paired, pick, within
from studies.publishing import Blocks, markdown_table, report, study_tables, write_page

SWEEPS = ("residual_growth", "residual_growth norm=rmsnorm arch.norm_place=both")
HIGH_LR = 0.3
METHOD = """\
A Llama block trains for 400 steps of 8 x 32 bytes: with no QK-norm, with one, and with a norm on \
each branch's output as well (`arch.norm_place=both`), which is the cure. A curve's gap is its \
loss at LR 0.3 above that at its best LR.

The test was fixed before training, and its seeds were new. The cure holds if, at every size, it \
closes over half of QK-norm's gap, lowers the loss at LR 0.3 and lowers LR sensitivity. Each 95% \
interval, over paired seeds, must lie wholly on that side."""


def publish(stored: bool = False) -> Blocks:
    study = report("residual_growth", SWEEPS, stored)
    rows = [
        ["parameters", "gap closed", "change in loss at LR 0.3", "change in sensitivity", "holds"]
    ]
    for panel in study.panels:
        closed, loss, sensitivity = effects(panel)
        outcome = all_of(within(closed, low=0.5), within(loss, high=0), within(sensitivity, high=0))
        low, high = closed.interval or (closed.mean, closed.mean)
        rows.append([
            size_label(panel.size or 0), f"{closed.mean:.0%} ({low:.0%} to {high:.0%})",
            f"{loss:.3f}", f"{sensitivity:.3f}", "yes" if outcome == REPRODUCED else outcome,
        ])  # fmt: skip
    body = "\n\n".join([METHOD, markdown_table(rows), study_tables(study)])
    write_page("residual_growth", "What fails after QK-norm", body, SWEEPS, stored)
    return {}


def effects(panel: Panel) -> tuple[Estimate, Estimate, Estimate]:
    """Returns the share of the gap that the cure closes, and its effect on loss and sensitivity."""
    plain, cured = (pick(panel.curves, norm="rmsnorm", norm_place=at) for at in ("pre", "both"))
    closed = [1 - after / before for before, after in zip(_gaps(plain), _gaps(cured), strict=True)]
    return (
        Estimate.of(closed),
        paired(_losses(cured, HIGH_LR), _losses(plain, HIGH_LR)),
        paired(cured.sensitivities().values(), plain.sensitivities().values()),
    )


def _losses(curve: Curve, lr: float) -> list[float]:
    return [curve.losses(seed, [lr])[0] for seed in curve.whole_seeds]


def _gaps(curve: Curve) -> list[float]:
    best = min((_losses(curve, lr) for lr in curve.lrs), key=fmean)
    return [high - low for high, low in zip(_losses(curve, HIGH_LR), best, strict=True)]
