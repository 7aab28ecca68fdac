"""A worker's part of one training step."""

from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    step: int
    slot: int
    """Which of the step's parts this is."""
    images: np.ndarray
    labels: np.ndarray


def slot_range(batch_size: int, slot: int, slots: int) -> slice:
    """A worker's part of the global batch, which need not divide evenly."""
    return slice(batch_size * slot // slots, batch_size * (slot + 1) // slots)
