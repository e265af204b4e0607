"""What a setting's annotation can say: the range of its values, and its roles."""

from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any


class Role(Enum):
    """A setting with no role is hashed, is shared by a stack, and makes a curve of its own.

    A role on a section holds for all of its settings.
    """

    UNHASHED = "is no part of a run's identity"
    PER_RUN = "may differ between the runs of a stack"
    PANEL = "losses under different values do not compete, so each value gets a panel"
    SIZE = "gets a panel too, and may differ between the sizes of one setting"
    OBSERVES = "changes what is logged but not what is trained, so it makes no new curve"


@dataclass(frozen=True)
class Range:
    low: float
    high: float = float("inf")
    includes_low: bool = True

    def __contains__(self, value: float) -> bool:
        above_low = value >= self.low if self.includes_low else value > self.low
        return above_low and value < self.high

    def __str__(self) -> str:
        low = f"at least {self.low:g}" if self.includes_low else f"above {self.low:g}"
        return low if self.high == float("inf") else f"{low} and below {self.high:g}"

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import PydanticCustomError, core_schema

        def check(value: float) -> float:
            if value not in self:
                raise PydanticCustomError("range", f"Input should be {self}")
            return value

        return core_schema.no_info_after_validator_function(check, handler(source))


Count = Annotated[int, Range(1)]
Positive = Annotated[float, Range(0, includes_low=False)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
