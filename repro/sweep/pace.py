"""Times the stacks as they train, and works out how long the rest will take."""

import heapq
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

# The pace is that of the last minute, and counts once it has been watched for a few seconds.
WINDOW_SECONDS, LEAST_SECONDS = 60.0, 4.0
# A stack stands for another whose step has about the same arithmetic, and about as many runs.
# Time is far from proportional to either, above all on a GPU.
SIMILAR_FLOPS, SIMILAR_WIDTH = 1.1, 1.5
# The time left is only a lower bound if compiling could make it this many times longer.
MAX_DOUBT = 1.3


@dataclass(eq=False)
class StackPace:
    """The progress of one stack. Times are seconds on any one clock."""

    runs: list[str]
    steps: int
    flops: int
    """Of one run's step."""
    program: str
    """Equal for stacks that share compiled code."""
    compiles: bool
    reached: dict[str, int] = field(default_factory=dict)
    """Each run's step, once a worker has taken it."""
    ended: set[str] = field(default_factory=set)
    taken_at: float | None = None
    startup: float | None = None
    """The time until its first steps were logged, which is mostly compiling."""
    points: deque[tuple[float, int]] = field(default_factory=deque)
    is_regular: bool = True
    """False once its runs train one after the other, as after a split."""

    def note(self, run: str, step: int, now: float) -> None:
        """Takes the step at which a run starts, and then each that it logs."""
        is_start = step <= self.reached.get(run, step)
        if step >= self.steps:
            self.ended.add(run)
        elif is_start:
            self.is_regular &= run not in self.reached and not self.points
            self.taken_at = now if self.taken_at is None else self.taken_at
        elif not self.points or step > self.points[-1][1]:
            if self.startup is None and self.taken_at is not None:
                self.startup = now - self.taken_at
            self.points.append((now, step))
            while len(self.points) > 2 and now - self.points[1][0] > WINDOW_SECONDS:
                self.points.popleft()
        self.reached[run] = step

    @property
    def is_done(self) -> bool:
        return len(self.ended) == len(self.runs)

    @property
    def step_seconds(self) -> float | None:
        if len(self.points) < 2 or not self.is_regular:
            return None
        (then, first), (now, last) = self.points[0], self.points[-1]
        return (
            (now - then) / (last - first) if now - then >= LEAST_SECONDS or self.is_done else None
        )

    @property
    def steps_left(self) -> int:
        return self.steps - max((s for s in self.reached.values() if s < self.steps), default=0)

    def phases(self) -> dict[str, str]:
        """Returns what each run that a worker has taken is doing."""
        phase = "training" if self.points else "compiling" if self.compiles else "starting"
        return dict.fromkeys(self.reached, phase)


def training_left(stack: StackPace, stacks: Sequence[StackPace]) -> float | None:
    """Returns the time for a stack's remaining steps, at its own pace or a similar stack's."""
    if not stack.is_regular or len(stack.reached) not in (0, len(stack.runs)):
        return None
    if own := stack.step_seconds:
        return own * stack.steps_left
    paces = [
        seconds * len(stack.runs) / len(other.runs)
        for other in stacks
        if _within(other.flops, stack.flops, SIMILAR_FLOPS)
        and _within(len(other.runs), len(stack.runs), SIMILAR_WIDTH)
        and (seconds := other.step_seconds)
    ]
    return sum(paces) / len(paces) * stack.steps_left if paces else None


def time_left(stacks: Sequence[StackPace], workers: int, now: float) -> tuple[float, bool]:
    """Returns the seconds until the last stack ends, and whether that is only a lower bound.

    A stack that is like none that has been timed counts for nothing, and makes it a bound.
    """
    timed = [stack for stack in stacks if stack.startup is not None]
    timed.sort(key=lambda stack: stack.taken_at or 0.0)
    left = sorted((s for s in stacks if not s.is_done), key=lambda s: s.taken_at is None)
    seen = {stack.program for stack in timed}
    low, high, is_bound = [], [], False
    for stack in left:
        steps = training_left(stack, stacks)
        least, most = _startup_range(stack, timed, workers, stack.program in seen)
        waited = 0.0 if stack.taken_at is None else now - stack.taken_at
        low.append((steps or 0.0) + max(0.0, least - waited))
        high.append((steps or 0.0) + max(0.0, most - waited))
        is_bound |= steps is None
        seen.add(stack.program)
    soonest, latest = span(low, workers), span(high, workers)
    if is_bound or latest > MAX_DOUBT * soonest:
        return soonest, True
    return (soonest + latest) / 2, False


def _startup_range(
    stack: StackPace, timed: Sequence[StackPace], workers: int, is_compiled: bool
) -> tuple[float, float]:
    """Returns the least and the most time that a stack is likely to take before its steps.

    A worker's first stack also pays for loading the compiler, so it gives only an upper limit.
    """
    if stack.startup is not None or not timed:
        return 0.0, 0.0
    alike = [
        other.startup or 0.0
        for at, other in enumerate(timed)
        if at >= workers and any(o.program == other.program for o in timed[:at]) == is_compiled
    ]
    if alike:
        return sum(alike) / len(alike), sum(alike) / len(alike)
    return 0.0, max(other.startup or 0.0 for other in timed)


def span(seconds: Sequence[float], workers: int) -> float:
    """Returns when the last stack ends, if each goes to the worker that is free first."""
    free_at = [0.0] * max(1, workers)
    for each in seconds:
        heapq.heapreplace(free_at, free_at[0] + each)
    return max(free_at)


def _within(one: float, other: float, factor: float) -> bool:
    return max(one, other) <= factor * min(one, other)
