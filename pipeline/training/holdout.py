"""Keeping images out of training, to compare priors on.

An image is known by its pixels. Its name, its place, its file format and the rest of the dataset have no say.
"""

import math

import numpy as np

from pipeline.training.dataset_index import DatasetIndex

MAX_COMPARED = 10_000
VALIDATED_SHARE, MAX_VALIDATED, LEAST_TO_VALIDATE = 0.02, 128, 32


def split(images: DatasetIndex, fraction: float) -> tuple[DatasetIndex, DatasetIndex]:
    """The training images and the held-out ones. A larger fraction holds out all that a smaller one does."""
    held = images.keys() < fraction * 2.0**64
    return images.where(~held), images.where(held, failures=False)


def for_validation(images: DatasetIndex, fraction: float | None) -> tuple[DatasetIndex, DatasetIndex]:
    """Like `split`, but of that fraction exactly. By default it is small, and of a small dataset, none."""
    keys = np.unique(images.keys())
    wanted = min(MAX_VALIDATED, math.ceil(VALIDATED_SHARE * len(keys))) if len(keys) >= LEAST_TO_VALIDATE else 0
    count = min(len(keys) - 1, wanted if fraction is None else math.ceil(fraction * len(keys)))
    held = images.keys() < keys[count]
    return images.where(~held), images.where(held, failures=False)


def apart_from(images: DatasetIndex, held_out: DatasetIndex) -> DatasetIndex:
    return images.where(~np.isin(images.keys(), held_out.keys()))


def to_compare(held_out: DatasetIndex, most: int = MAX_COMPARED) -> DatasetIndex:
    """The held-out images without their duplicates, which would make a chance gain look certain."""
    return held_out.where(np.sort(np.unique(held_out.keys(), return_index=True)[1][:most]))
