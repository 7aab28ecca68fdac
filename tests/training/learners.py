"""A small learner and its batches."""

import numpy as np
import torch

from pipeline.diffusion.sde import VP
from pipeline.networks.architectures.pyramid import PyramidArchitecture
from pipeline.networks.architectures.unet import UNetArchitecture
from pipeline.networks.prior import PriorConfig
from pipeline.training.batch import Batch
from pipeline.training.learner import Hyperparameters, Learner
from tests.support import crop

IMAGES = np.stack([crop(index, 8, 8) * 255 for index in range(8)]).astype(np.uint8)


PROFILED = {"network": PyramidArchitecture(widths=(8, 16), blocks=1), "noise": {"real": 0.3, "holes": 0.3, "blur": 0.3}}


def learner(
    sde=None,
    loss="gamma_squared",
    prediction="edm",
    device="cpu",
    precision=torch.float32,
    network=None,
    noise=None,
    **more,
):
    network = network or UNetArchitecture(widths=(8, 16), blocks=1, attention=(1,))
    card = PriorConfig(
        network=network,
        sde=sde or VP(),
        prediction=prediction,
        channels=3,
        size=(8, 8),
        classes=("a", "b"),
        noise=noise or {},
    )
    return Learner(
        Hyperparameters(card, loss, steps=6, batch_size=8, learning_rate=1e-2, seed=0, **more),
        torch.device(device),
        precision,
    )


def batch(step):
    return Batch(step, 0, IMAGES, np.arange(8) % 2)
