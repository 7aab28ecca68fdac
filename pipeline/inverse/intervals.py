"""Bounds for each pixel from the spread of several draws, scaled by split conformal calibration.

A row's loss is the share of its values outside the bounds, as in Angelopoulos et al., *Conformal Risk Control*.
Arrays are (C, H, W), all in the same units.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# These four were chosen once, on BSDS crops. Fitting them to the calibration's rows would void the guarantee.
# A stored factor holds for these values only.
_SMOOTHING = 1.5
"""The standard deviation, in pixels, of the Gaussian that smooths the draws' variance."""
_OWN_SHARE = 0.3
"""The share of a pixel's own variance that is not smoothed, so that a single missing pixel keeps wider bounds."""
_FLOOR = 0.1
"""As a fraction of the row's RMS spread. Draws may agree exactly and still be wrong."""
_POWER = 0.6
"""At the same coverage, bounds in proportion to the spread are wider on average, often more than a constant width."""

_QUANTILES = 1000
"""A row is kept as this many quantiles, whatever its size. That adds at most 0.001 to the coverage."""


def relative_width(spread: np.ndarray) -> np.ndarray:
    """Half the width of each value's bounds, but for the calibrated factor."""
    from scipy.ndimage import gaussian_filter

    variance = np.square(spread, dtype=np.float64)
    smoothed = _OWN_SHARE * variance + (1 - _OWN_SHARE) * gaussian_filter(variance, (0, _SMOOTHING, _SMOOTHING))
    return (smoothed + _FLOOR**2 * variance.mean()) ** (_POWER / 2)


def bounds(x: np.ndarray, spread: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    half = factor * relative_width(spread)
    return (x - half).astype(np.float32), (x + half).astype(np.float32)


def covered(truth: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    return (lower <= truth) & (truth <= upper)


class Scores(NamedTuple):
    """What calibration keeps of one row with a truth."""

    ratios: np.ndarray
    """Quantiles of the absolute error over `relative_width`: the conformal scores."""
    errors: np.ndarray
    """Quantiles of the absolute error, which give the constant width to compare with."""
    mean_relative_width: float

    @classmethod
    def of(cls, x: np.ndarray, spread: np.ndarray, truth: np.ndarray) -> "Scores":
        error, width = np.abs(np.subtract(x, truth, dtype=np.float64)), relative_width(spread)
        ratio = np.divide(error, width, out=np.where(error > 0, np.inf, 0), where=width > 0)
        return cls(_quantiles(ratio), _quantiles(error), float(width.mean()))


def _quantiles(values: np.ndarray) -> np.ndarray:
    """Each is rounded up to one of the values, so that they never overstate a coverage."""
    return np.sort(values, axis=None)[(np.arange(1, _QUANTILES + 1) * values.size - 1) // _QUANTILES]


class Scaling(NamedTuple):
    """The calibrated factor, and how the bounds did on the rows that gave it."""

    factor: float
    rows: int
    guaranteed: float
    """The least that the expected coverage of a new, exchangeable row can be."""
    standard_error: float
    """Of the coverage that this factor has on such rows."""
    width: float
    constant_width: float
    """The one width for all pixels that covers as many."""

    @classmethod
    def of(cls, rows: Sequence[Scores], level: float) -> "Scaling":
        """The least factor that covers this share of the values, with each row counting the same.

        Conformal risk control would aim at level (n + 1) / n, which covers far too much when n is small. Aiming at
        the level itself is that method for the level `guaranteed`.
        """
        ratios, errors = np.stack([each.ratios for each in rows]), np.stack([each.errors for each in rows])
        factor, constant = (float(np.quantile(each, level, method="inverted_cdf")) for each in (ratios, errors))
        return cls(
            factor=factor,
            rows=len(rows),
            guaranteed=level * len(rows) / (len(rows) + 1),
            standard_error=float((ratios <= factor).mean(axis=1).std(ddof=1)) / math.sqrt(len(rows)),
            width=2 * factor * math.fsum(each.mean_relative_width for each in rows) / len(rows),
            constant_width=2 * constant,
        )
