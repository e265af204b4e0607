"""How far a loss scatters from point to point, whatever its trend."""

from collections import deque

NOISE_WINDOW = 100
# The means of the two measures on unit normal draws.
MEAN_BEND, MEAN_EXCESS = 1.954, 0.5
# An outlier counts as at most this many times the usual value, or as this many nats.
CLIP_FACTOR, CLIP_NATS = 8.0, 0.5
# Points count late, or the start of a jump would raise its own threshold.
DELAY = 2


class Noise:
    """The larger of two running estimates of the standard deviation.

    Second differences ignore a descent, but miss noise that lasts several steps, as when batches
    are sorted by length. The excess over the usual level catches that.
    """

    def __init__(self) -> None:
        self.sigma = 0.0
        self._by_bend = self._by_excess = 0.0
        self._points = 0
        self._losses: deque[float] = deque(maxlen=3 + DELAY)
        self._excesses: deque[float] = deque(maxlen=1 + DELAY)

    def add(self, loss: float, usual: float) -> None:
        self._losses.append(loss)
        self._excesses.append(loss - usual)
        if len(self._losses) < 3 + DELAY:
            return
        a, b, c, d, e = self._losses
        # An unbroken fall bends too, most of all at the start, but that is no noise.
        bend = 0.0 if a > b > c > d > e else abs(a - 2 * b + c) / MEAN_BEND
        excess = self._excesses[0] / MEAN_EXCESS if self._excesses[0] > 0 else 0.0
        self._points += self._points < NOISE_WINDOW
        if bend > CLIP_NATS or excess > CLIP_NATS:
            cap = max(CLIP_FACTOR * self.sigma, CLIP_NATS)
            bend, excess = min(bend, cap), min(excess, cap)
        self._by_bend += (bend - self._by_bend) / self._points
        self._by_excess += (excess - self._by_excess) / self._points
        self.sigma = self._by_bend if self._by_bend > self._by_excess else self._by_excess
