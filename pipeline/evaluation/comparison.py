"""Whether one prior denoises better than another by more than chance."""

import math
from dataclasses import dataclass

import numpy as np

from pipeline.evaluation.metrics import mean_and_interval


def denoising_error(errors: np.ndarray) -> tuple[float, np.ndarray]:
    """The geometric mean over noise levels of the mean error over images, from errors (images, levels).

    With it comes a value for each image. To first order, the result's logarithm moves as their mean does.
    """
    means = errors.mean(axis=0).clip(1e-30)
    return float(np.exp(np.log(means).mean())), (errors / means).mean(axis=1) - 1


@dataclass(frozen=True)
class Comparison:
    champion: float
    challenger: float
    gain: float
    """The fraction by which the challenger's error is lower."""
    interval: tuple[float, float]
    """The gain's, at 95%."""
    images: int

    @property
    def better(self) -> bool:
        return self.interval[0] > 0


def compare(champion: np.ndarray, challenger: np.ndarray) -> Comparison:
    """Errors (images, levels) on the same two or more images and noise. Pairing cancels how hard each image is."""
    (old, old_parts), (new, new_parts) = denoising_error(champion), denoising_error(challenger)
    change, interval = mean_and_interval(math.log(new / old) + new_parts - old_parts)
    assert interval is not None
    return Comparison(
        old, new, -math.expm1(change), (-math.expm1(interval[1]), -math.expm1(interval[0])), len(champion)
    )
