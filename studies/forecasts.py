"""Measures the forecast's errors on our own sweeps and on synthetic laws."""

import math
from dataclasses import dataclass, replace

import numpy as np

from repro.curves.power_law import Point
from repro.curves.study import Study, load_study
from repro.curves.trends import Trend
from repro.forecast.figure import render_fits
from repro.forecast.prediction import Prediction, SettingForecast, forecast_settings, predict
from repro.text import size_label
from studies.publishing import markdown_table
from studies.sweeps import RESULTS

FOLDER = RESULTS / "forecast_errors"
NEW_SETTINGS = {"llama": "arch=llama", "prose": "English prose"}
QUANTITIES = ("largest usable LR", "best LR")
# In log LR: each size's distance from the law, each seed's, and the term in log size squared.
SYNTHETIC_LAWS = {
    "exact": (0.0, 0.1, 0.0),
    "sizes scatter by 10%": (0.1, 0.1, 0.0),
    "sizes scatter by 30%, seeds by 20%": (0.3, 0.2, 0.0),
    "the exponent falls by 0.09 a decade": (0.05, 0.1, 0.02),
    "the exponent falls by 0.23 a decade": (0.05, 0.1, 0.05),
}
SYNTHETIC_DRAWS = 500


@dataclass(frozen=True)
class Trial:
    """A forecast of a study's largest size from its others."""

    forecast: SettingForecast
    real: tuple[Point, Point]

    @property
    def pairs(self) -> list[tuple[Prediction, Point]]:
        return list(zip((self.forecast.usable, self.forecast.best), self.real, strict=True))


def hold_out_largest(study: Study) -> list[Trial]:
    """For each setting that has the largest size and a smaller one."""
    size = max(curve.size or 0 for curve in study.curves)
    smaller = replace(study, panels=[p for p in study.panels if p.size != size])
    real = {
        setting.name: (setting.usable.trend.points[-1], setting.best.trend.points[-1])
        for setting in forecast_settings(study, {"size": size})
        if setting.curves and setting.curves[-1].size == size
    }
    found = forecast_settings(smaller, {"size": size})
    return [Trial(f, real[f.name]) for f in found if f.name in real]


def new_settings() -> list[Trial]:
    return [
        replace(trial, forecast=replace(trial.forecast, name=title))
        for name, title in NEW_SETTINGS.items()
        for trial in hold_out_largest(load_study([FOLDER / f"{name}.csv"]))
    ]


def figure() -> bytes:
    trials = new_settings()
    return render_fits([t.forecast for t in trials], "png", [t.real for t in trials])


def error_table(trials: list[Trial]) -> str:
    rows = [["setting", "", "forecast", "real", "forecast / real", "covered"]]
    for trial in trials:
        for quantity, (found, real) in zip(QUANTITIES, trial.pairs, strict=True):
            scores = ["", ""]
            if (lr := found.lr) and not real.bound:
                scores = [
                    f"{lr.value / math.exp(real.log):.2f}",
                    "yes" if lr.low <= math.exp(real.log) <= lr.high else "no",
                ]
            name = f"{trial.forecast.name} at {size_label(round(real.at['size']))}"
            floor = f"{real.bound} {math.exp(real.log):.2g}".strip()
            rows.append([name, quantity, str(lr or "refused"), floor, *scores])
    return markdown_table(rows)


def synthetic_coverage(
    count: int,
    scatter: float,
    seed_noise: float,
    bend: float,
    draws: int = SYNTHETIC_DRAWS,
    reach: int = 10,
) -> float:
    """Returns the share of draws that are covered, at `reach` times the largest size."""
    generator = np.random.default_rng(1)
    sizes = [25_000 * 3**index for index in range(count)]

    def point(size: int) -> Point:
        x = math.log(size / sizes[-1])
        centre = -4 - 0.5 * x - bend * x**2 + generator.normal(0, scatter)
        seeds = generator.normal(centre, seed_noise, 3)
        return Point({"size": size}, math.exp(seeds.mean()), "", seeds.std(ddof=1) / math.sqrt(3))

    covered = 0
    for _ in range(draws):
        real = point(reach * sizes[-1])
        if lr := predict(Trend([point(size) for size in sizes]), real.at).lr:
            covered += lr.low <= real.lr <= lr.high
    return covered / draws


def synthetic_table() -> str:
    cases = (3, 10), (5, 10), (5, 100)
    rows = [["law", *(f"{count} sizes, {reach} times" for count, reach in cases)]]
    for name, law in SYNTHETIC_LAWS.items():
        shares = (synthetic_coverage(count, *law, reach=reach) for count, reach in cases)
        rows.append([name, *(f"{share:.0%}" for share in shares)])
    return markdown_table(rows)


def measured_blocks() -> dict[str, str]:
    headline = hold_out_largest(load_study([RESULTS / "lr_sensitivity" / "runs.csv"]))
    return {"forecast-new": error_table(new_settings()), "forecast-headline": error_table(headline)}


def blocks() -> dict[str, str]:
    return measured_blocks() | {"forecast-synthetic": synthetic_table()}
