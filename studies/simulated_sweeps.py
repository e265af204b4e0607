"""Draws sweeps from known curves, with the noise of our published runs and with worse."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from repro.analysis.margin import DEFAULT_MARGIN
from repro.analysis.runs import Run
from repro.analysis.verdict import decide

INIT_LOSS = 6.0
USUAL_GRID = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
# The standard deviation over seeds in our published sweeps, by the loss above the best.
CALM, NOISE_AT = 0.012, ((0, 0.065, 0.135, 0.27, 1.0), (0.012, 0.02, 0.025, 0.04, 0.1))

Shape = Callable[[np.ndarray], np.ndarray]
"""The mean loss at each LR. NaN is a divergence."""


def through(*losses: float) -> Shape:
    from scipy.interpolate import PchipInterpolator

    curve = PchipInterpolator(np.log(USUAL_GRID), losses)
    return lambda lrs: np.asarray(curve(np.log(lrs)))


def bowl(lrs: np.ndarray) -> np.ndarray:
    return np.asarray(1.5 + 0.06 * np.log(lrs / 5e-3) ** 2)


NORMED = through(1.90, 1.60, 1.475, 1.475, 1.54, 1.61, 1.74)
SHAPES: dict[str, Shape] = {
    "a slow rise, as with QK-norm": NORMED,
    "a steep rise, as without": through(1.90, 1.61, 1.48, 1.52, 1.86, 2.69, 2.85),
    "a parabola": bowl,
    "flat, then a stall": lambda lrs: np.where(lrs < 0.05, 1.5 + (bowl(lrs) - 1.5) / 4, 4.0),
    "falling, then NaN": lambda lrs: np.where(lrs < 0.02, 1.5 - 0.05 * np.log(lrs / 0.02), np.nan),
}
GRIDS = {"3x apart": 10**0.5, "2x apart": 2.0, "1.4x apart": 2**0.5, "a grid for each curve": 0.0}


@dataclass(frozen=True)
class Tail:
    """How runs differ from their curve."""

    scale: float = 1.0
    freedom: float = math.inf
    """Of Student's distribution."""
    shared_shift: float = 0.0
    own_shift: float = 0.0
    diverging: float = 0.0
    """The chance that a run diverges, at LRs within a factor of 3 below the edge."""


TAILS = {
    "normal": Tail(),
    "heavy tails": Tail(freedom=3),
    "a tenth of the noise": Tail(scale=0.1),
    "three times the noise": Tail(scale=3),
    "seeds shift all curves": Tail(shared_shift=0.04),
    "seeds shift each curve": Tail(own_shift=0.025),
    "runs diverge by chance": Tail(diverging=0.25),
}


@dataclass(frozen=True)
class Truth:
    """A setting whose mean loss is known at every LR."""

    shape: Shape
    tail: Tail

    def losses(self, lrs: Sequence[float] | np.ndarray) -> np.ndarray:
        return self.shape(np.array(lrs))

    def edge(self) -> float:
        """Returns the LR at which the whole curve, and not just a grid of it, leaves the margin."""
        lrs = np.geomspace(USUAL_GRID[0], USUAL_GRID[-1], 2000)
        losses = self.losses(lrs)
        return float(lrs[losses <= np.nanmin(losses) + DEFAULT_MARGIN][-1])

    def runs(
        self, name: str, lrs: Sequence[float], shifts: np.ndarray, generator: np.random.Generator
    ) -> list[Run]:
        """`shifts` are what each seed adds to every curve."""
        means, tail = self.losses(lrs), self.tail
        size, best = (len(shifts), len(lrs)), np.nanargmin(means)
        spread = np.where(
            np.arange(len(lrs)) < best, CALM, np.interp(means - means[best], *NOISE_AT)
        )
        units = generator.standard_normal(size)
        if tail.freedom < math.inf:
            units = generator.standard_t(tail.freedom, size) * math.sqrt(1 - 2 / tail.freedom)
        shifts = shifts + generator.normal(0, tail.own_shift, len(shifts))
        losses = means + tail.scale * spread * units + shifts[:, None]
        is_risky = np.array(lrs) > self.edge() / 3 if tail.diverging else False
        losses[is_risky & (generator.random(size) < tail.diverging)] = np.nan
        return [
            finished_run(name, lr, seed, float(loss))
            for seed, row in enumerate(losses)
            for lr, loss in zip(lrs, row, strict=True)
        ]


def grid(factor: float, generator: np.random.Generator) -> list[float]:
    """Returns LRs that are `factor` apart. With 0, their spacing and both ends are random."""
    low, high = USUAL_GRID[0], USUAL_GRID[-1]
    if not factor:
        factor, low = generator.uniform(2, 3.5), low * generator.uniform(1, 4)
        high /= generator.choice([1, 1, 10, 50])
    count = max(2, int(math.log(high / low) / math.log(factor) + 1e-9) + 1)
    return [float(f"{low * factor**power:.3g}") for power in range(count)]


def finished_run(name: str, lr: float, seed: int, loss: float, init_loss: float = INIT_LOSS) -> Run:
    return Run(
        f"{name} {lr} {seed}", "", {"norm.name": name}, lr, seed, status="finished",
        init_loss=init_loss, final_loss=loss, lr_ties=[{}],
        verdict=decide(init_loss=init_loss, final_loss=loss),
    )  # fmt: skip
