"""How close an image is to its truth, and how sure a mean is. Images are arrays (C, H, W) on [0, 1]."""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.units import UNIT, ValueRange

MAX_PSNR = 100.0
_SSIM_WINDOW = 7


def scored_truth(truth: np.ndarray, units: ValueRange) -> np.ndarray:
    """On [0, 1]. Any other range is a window on the data, to which the truth is clipped as a result is."""
    return truth if units == UNIT else units.to_unit(truth).clip(0, 1)


def psnr(image: np.ndarray, truth: np.ndarray) -> float:
    """In dB, of the image clamped to [0, 1]. An exact match scores MAX_PSNR, so that means stay finite."""
    error = float(np.mean(np.square(_clamped(image, truth) - truth), dtype=np.float64))
    return -10 * math.log10(max(error, 10 ** (-MAX_PSNR / 10)))


def ssim(image: np.ndarray, truth: np.ndarray) -> float | None:
    """scikit-image's, of the clamped image, averaged over channels. None below 3 pixels a side."""
    from skimage.metrics import structural_similarity

    image = _clamped(image, truth)
    side = min(_SSIM_WINDOW, *image.shape[1:])
    if side < 3:
        return None
    window = side if side % 2 else side - 1
    return float(structural_similarity(image, truth, win_size=window, data_range=1, channel_axis=0))


def mean_and_interval(values: Sequence[float] | np.ndarray) -> tuple[float, tuple[float, float] | None]:
    """The mean and its 95% confidence interval, by Student's t. One value has no interval."""
    from scipy.special import stdtrit

    count = len(values)
    if not count:
        raise ValueError("there are no values to average")
    mean = float(np.mean(values, dtype=np.float64))
    if count == 1:
        return mean, None
    margin = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1, dtype=np.float64)) / math.sqrt(count)
    return mean, (mean - margin, mean + margin)


def _clamped(image: np.ndarray, truth: np.ndarray) -> np.ndarray:
    # Broadcasting would compare grey with colour, and say nothing.
    if image.shape != truth.shape:
        raise ValueError(f"the image has the shape {list(image.shape)}, but its truth has {list(truth.shape)}")
    return image.clip(0, 1)
