"""What the first pass finds of a dataset's values, and the range that follows from it."""

import math
from typing import NamedTuple

import numpy as np

from pipeline.data.images.values import Values
from pipeline.errors import Refused
from pipeline.units import LEAST_FILLED, UNIT, ValueRange

_MOST_CLIPPED = 0.99


class Survey(NamedTuple):
    low: float = math.inf
    high: float = -math.inf
    values: int = 0
    clipped: int = 0
    """The values outside the range, where that was known."""
    pictures: int = 0
    """The images that were read as intensities on [0, 1]."""
    arrays: int = 0
    """The others."""
    deep: int = 0
    """Those of either kind that 8 bits would round."""
    sixteen_bit: int = 0
    complex: int = 0

    @classmethod
    def of(cls, image: Values, units: ValueRange | None) -> "Survey":
        array = image.array
        low, high = float(array.min()), float(array.max())
        outside = units is not None and (low < units.low or high > units.high)
        clipped = np.count_nonzero((array < units.low) | (array > units.high)) if units and outside else 0
        white = image.white
        kinds = bool(white), not white, white != 255, white == 65535, image.is_complex
        return cls(low, high, array.size, int(clipped), *map(int, kinds))

    def plus(self, other: "Survey") -> "Survey":
        sums = (own + others for own, others in zip(self[2:], other[2:], strict=True))
        return Survey(min(self.low, other.low), max(self.high, other.high), *sums)

    def measured_range(self) -> ValueRange:
        """Pictures keep [0, 1], and so do arrays that lie in it and fill most of it. Complex zero is the middle."""
        if self.pictures >= self.arrays or (self.low >= 0 and self.high <= 1 and self.high - self.low >= 0.5):
            return UNIT
        if self.low == self.high:
            raise Refused(f"Every value of input is {self.low:g}, so it has no range. Give other images, or set range.")
        largest = max(-self.low, self.high)
        return ValueRange(-largest, largest) if self.complex else ValueRange(self.low, self.high)

    def check(self, units: ValueRange) -> None:
        if self.clipped > _MOST_CLIPPED * self.values:
            raise Refused(
                f"The range is {units}, but nearly all values of input lie outside it. "
                f"They run from {self.low:.6g} to {self.high:.6g}. Set range in the data's own units."
            )

    def notes(self, units: ValueRange) -> list[str]:
        notes = []
        if self.clipped:
            notes.append(
                f"The values run from {self.low:.6g} to {self.high:.6g}. "
                f"Those outside the range {units} are clipped to it ({100 * self.clipped / self.values:.2g}%)."
            )
        if self.deep and (filled := (self.high - self.low) / units.width) < LEAST_FILLED:
            white = 65535 if self.sixteen_bit else 1
            notes.append(
                f"The values fill only {filled:.1%} of the range {units}, and a prior learns them better if they fill "
                f"most of it. To train in their own units, set range=[{self.low * white:.5g},{self.high * white:.5g}]."
            )
        return notes
