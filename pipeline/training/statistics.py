"""What a prior records of its training pixels."""

import numpy as np
import torch

from pipeline.data.images.transforms import white_of
from pipeline.diffusion.denoiser import to_model_range
from pipeline.inverse.spectrum import measure_spectrum
from pipeline.networks.prior import DataStatistics
from pipeline.training.dataset import TrainDataset

EXAMPLES = 2048
MIN_STD = 0.05
"""The least standard deviation that is recorded, which keeps the network's input finite on flat images."""


def measure_statistics(dataset: TrainDataset) -> DataStatistics:
    """Measure the mean, deviation and spectrum of the run's first examples, which are a random sample."""
    pixels, _ = dataset.examples(np.arange(max(1, min(EXAMPLES, dataset.block_examples // 4))))
    x = to_model_range(torch.from_numpy(pixels) / white_of(pixels))
    return DataStatistics(
        mean=float(x.mean()), std=max(MIN_STD, float(x.std(correction=0))), spectrum=measure_spectrum(x)
    )
