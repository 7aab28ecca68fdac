"""The data's own units, and the map between them and [0, 1], on which networks and solvers work."""

from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator

_LARGEST, _LEAST_WIDTH = 1e30, 1e-30
_LEAST_COUNT = 2
LEAST_FILLED = 0.125
"""Images that span less of a range than this are probably in other units."""


class ValueRange(NamedTuple):
    """The values that stand for 0 and 1. The methods take arrays, tensors and numbers."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"[{self.low:.7g}, {self.high:.7g}]"

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def takes_counts(self) -> bool:
        """Whether a picture of whole numbers is read as those numbers. In a range this low, its white is 1."""
        return self.high > _LEAST_COUNT

    def to_unit(self, values: Any) -> Any:
        return values if self == UNIT else (values - self.low) / self.width

    def from_unit(self, values: Any) -> Any:
        return values if self == UNIT else self.low + self.width * values


UNIT = ValueRange(0.0, 1.0)


def _pair(value: Any) -> Any:
    if not hasattr(value, "__len__") or isinstance(value, str) or len(value) != 2:
        raise ValueError(f"it is {value!s:.80}, but must be the lowest and the highest value, such as [-1000,2000]")
    return value


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    found = ValueRange(*bounds)
    if found.width <= 0:
        raise ValueError(f"it is {found}, but must give the lowest value and then a higher one, such as [-1000,2000]")
    if found.width < _LEAST_WIDTH or max(map(abs, found)) > _LARGEST:
        raise ValueError(f"it is {found}, which 32-bit floats cannot work in. Give the data in other units")
    return found.low, found.high


Range = Annotated[tuple[float, float], BeforeValidator(_pair), AfterValidator(_rising)]
"""A `ValueRange` as a setting."""
