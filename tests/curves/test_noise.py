"""The noise model agrees with textbook tests, and is right as often as it says."""

import numpy as np
import pytest
from scipy import stats

from repro.curves.noise import Noise, Runs
from studies.advice_rates import simulate
from studies.simulated_sweeps import GRIDS, SHAPES


def runs_of(losses):
    """Takes [seed, LR]."""
    seeds, at = np.indices(losses.shape).reshape(2, -1)
    return Runs(at, seeds.tolist(), losses.ravel(), np.zeros(losses.shape[1], bool), None)


@pytest.mark.parametrize(("curves", "seeds"), [(2, 3), (4, 5), (10, 2)])
def test_at_one_lr_it_is_tukeys_test_of_a_block_design(curves, seeds):
    losses = np.random.default_rng(0).normal(2, 0.01, (curves, seeds))
    rest = losses - losses.mean(0) - losses.mean(1, keepdims=True) + losses.mean()
    freedom = (curves - 1) * (seeds - 1)
    expected = stats.studentized_range.ppf(0.95, curves, freedom) * np.sqrt(
        (rest**2).sum() / freedom
    )
    noise = Noise.pooled([runs_of(own[:, None]) for own in losses])
    assert noise.clear_gap(curves, 0.05) == pytest.approx(expected, rel=0.03)


def test_it_recovers_a_known_scatter_beside_large_shifts():
    generator = np.random.default_rng(0)
    means, shifts = np.array([2.3, 2.2, 2.0, 2.001, 2.002]), generator.normal(0, 0.1, (40, 1))
    curves = [runs_of(generator.normal(means + shifts, 0.01)) for _ in range(4)]
    noise = Noise.pooled(curves)
    assert noise.gap.mean**0.5 == pytest.approx(0.01, rel=0.15)
    assert noise.loss.mean**0.5 == pytest.approx(shifts.std(ddof=1), rel=0.05)


@pytest.mark.slow
def test_equal_curves_stay_in_a_worse_one_is_out_and_the_intervals_hold():
    generator = np.random.default_rng(2)
    rows = [
        simulate(shape, grid, "normal", curves, 3, generator)
        for shape in SHAPES
        for grid in [*GRIDS][:2]
        for curves in (2, 2, 2, 2, 2, 3, 3, 3, 5, 8)
    ]
    share = {key: np.mean([row[key] for row in rows]) for key in ("equal", "worse", "edge", "loss")}
    assert share["equal"] <= 0.05
    assert min(share["worse"], share["edge"], share["loss"]) >= 0.9
