"""A worker's part of one training step."""

from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    step: int
    rank: int
    """The rank of the worker that this part is for."""
    images: np.ndarray
    """(B, C, H, W): bytes, or floats on [0, 1]."""
    labels: np.ndarray


def rank_range(batch_size: int, rank: int, ranks: int) -> slice:
    """A worker's part of the global batch, which need not divide evenly."""
    return slice(batch_size * rank // ranks, batch_size * (rank + 1) // ranks)
