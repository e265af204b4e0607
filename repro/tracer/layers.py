"""Sorts attention calls into the layers and forward passes of a model."""

import sys
from collections import Counter
from dataclasses import dataclass
from types import FrameType

from torch import Tensor, nn

from repro.tracer.calls import Call, Measured


@dataclass(frozen=True)
class Place:
    """The innermost and outermost `forward` of the model's modules that are running."""

    name: str = ""
    frame: FrameType | None = None
    outer_name: str = ""
    outer_frame: FrameType | None = None
    foreign: bool = False
    """Inside some other model, such as a teacher."""


class Layers:
    """Collects the measured calls of one model, layer by layer."""

    def __init__(self, model: object, pool: bool) -> None:
        modules = model.named_modules() if isinstance(model, nn.Module) else ()
        self._modules = {id(module): (name, type(module)) for name, module in modules}
        self.pool = pool
        # By the module's name, and how many layers it has made before in the same pass.
        self.found: dict[tuple[str, int], Measured] = {}
        self.missed: dict[str, str] = {}
        self.ambiguous: set[str] = set()
        self.dropped_passes = 0
        self._in_pass: Counter[str] = Counter()
        self._has_own = False
        self.release()

    def release(self) -> None:
        """Lets go of the last call's frames and tensors."""
        self._last: tuple[Place, Call] | None = None
        self._rows_so_far = 0

    def place(self) -> Place:
        """Finds the running modules on the call stack, since hooks miss a direct `forward`."""
        running, foreign = [], False
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code.co_name in ("forward", "_call_impl"):
                owner = frame.f_locals.get("self")
                foreign |= isinstance(owner, nn.Module)
                if id(owner) in self._modules:
                    running.append((self._modules[id(owner)][0], frame))
            frame = frame.f_back
        return Place(*running[0], *running[-1]) if running else Place(foreign=foreign)

    def takes(self, place: Place) -> bool:
        return not (place.foreign and self._has_own)

    def add(self, place: Place, call: Call, measured: Measured) -> None:
        if place.frame and not self._has_own:
            self._has_own, self._last = True, None
            self.found.clear()
            self._in_pass.clear()
        continues = False
        if self._last is not None:
            last_place, last_call = self._last
            if place.outer_frame is not last_place.outer_frame:
                again = place.outer_name == last_place.outer_name or place.name in self._in_pass
                if again and place.frame:
                    self.start_pass(drops=not self.pool)
            elif place.frame is last_place.frame:
                continues = self._is_next_block(last_call, call)
                if place.frame and not continues:
                    self.ambiguous.add(place.name)
        self._last = place, call
        self._rows_so_far = call.query.shape[-2] + continues * self._rows_so_far
        self._in_pass[place.name] += not continues
        key = place.name, self._in_pass[place.name] - 1
        self.found[key] = self.found[key].pooled(measured) if key in self.found else measured

    def start_pass(self, drops: bool) -> None:
        self._in_pass.clear()
        if drops:
            self.dropped_passes += 1
            self.found.clear()

    def _is_next_block(self, last: Call, call: Call) -> bool:
        """Tells whether a call takes more queries to the same keys, as chunked attention does."""
        if last.query.shape[:-2] != call.query.shape[:-2]:
            return False
        fits = self._rows_so_far + call.query.shape[-2] <= call.key.shape[-2]
        if last.key.data_ptr() == call.key.data_ptr():
            return fits or _follows(last.query, call.query)
        return fits and _follows(last.query, call.query)

    def doubts(self) -> list[str]:
        """Says why the layers that were found may be incomplete or miscounted."""
        missed = self.missed | dict.fromkeys(self._unseen_siblings(), "it made no known call")
        doubts = [
            f"repro.watch may have missed attention in {_some(names)}: {reason}. Layers are "
            "numbered without it, and `seen.names` gives their modules."
            for reason in dict.fromkeys(missed.values())
            if (names := [name for name in missed if missed[name] == reason])
        ]
        if self.ambiguous:
            doubts.append(
                f"repro.watch saw several attention calls in one `forward` of "
                f"{_some(sorted(self.ambiguous))}, and counts each as a layer."
            )
        if self.dropped_passes:
            doubts.append(
                f"repro.watch dropped {self.dropped_passes} earlier call(s) of the model, since "
                "the last call counts. Pass pool=True to measure micro-batches as one batch."
            )
        return doubts

    def _unseen_siblings(self) -> list[str]:
        """Lists the modules of the same class as a measured one, in which no attention was seen."""
        names = {name for name, _ in self.found}
        classes = {kind for name, kind in self._modules.values() if name in names}
        known = names | set(self.missed)
        return [n for n, kind in self._modules.values() if kind in classes and n not in known]


def _follows(first: Tensor, second: Tensor) -> bool:
    """Tells whether they are neighbouring rows of one tensor."""
    same = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    end = first.storage_offset() + first.shape[-2] * first.stride(-2)
    return same and second.storage_offset() == end


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(name or "the model" for name in names[:3]) + more
