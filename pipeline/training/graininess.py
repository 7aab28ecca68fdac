"""A warning that the training images are grainy, since a prior takes whatever they show for detail."""

import statistics
from dataclasses import replace

import numpy as np
import torch

from pipeline.inverse.estimators.noise import estimate_noise
from pipeline.inverse.estimators.noise_reading import VISIBLE
from pipeline.training.dataset import TrainDataset

_EXAMPLES, _PATCH_SIDE = 16, 192
"""So many examples are measured. Patches are cut this large for it, since coarse grain needs room to show."""
_LEAST_SIDE = 48
"""In a smaller image, texture cannot be told from noise."""
_SURE = 0.5
_MANY = 1 / 3


def grain_warning(dataset: TrainDataset) -> str | None:
    """It measures a random sample at the scale that training sees, where shrinking may have removed the grain."""
    channels, side, _ = dataset.shape
    if dataset.patches:
        side = min(_PATCH_SIDE, int(np.quantile(dataset.index.shapes[:, 1:].min(axis=1), 0.1)))
        dataset = replace(dataset, shape=(channels, side, side), decoded=None)
    if side < _LEAST_SIDE:
        return None
    found = [estimate_noise(torch.tensor(each)) for each in dataset.examples(np.arange(_EXAMPLES))[0]]
    grainy = [255 * each.seen for each in found if each.seen >= VISIBLE and each.confidence >= _SURE]
    if len(grainy) < _MANY * _EXAMPLES:
        return None
    return (
        f"The images are grainy: {len(grainy)} of {_EXAMPLES} examples have noise, typically of "
        f"{statistics.median(grainy):.0f} levels in 255. A prior will learn that grain as detail, and leave it in what "
        "it restores. Train on cleaner images, or shrink these to half their size."
    )
