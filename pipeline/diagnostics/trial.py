"""A few steps of training and of restoration, whose results on any device can be compared with a CPU's."""

from typing import NamedTuple

import numpy as np
import torch

from pipeline.diffusion.sde import EDM
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Blur
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from pipeline.networks.acceleration.optimise import optimise_for_inference
from pipeline.networks.architectures.presets import PRESETS
from pipeline.networks.loading import PHOTO, load_prior
from pipeline.networks.prior import PriorConfig
from pipeline.training.batch import Batch
from pipeline.training.learner import Hyperparameters, Learner

STEPS, IMAGES, SIDE = 8, 4, 16
NOISE = Gaussian(sigma=0.05)


class Tolerance(NamedTuple):
    loss: float
    """A fraction of each step's loss."""
    pixels: float
    """The RMS difference, on [0, 1]."""


TOLERANCES = {
    torch.float32: Tolerance(0.002, 0.25 / 255),
    torch.float16: Tolerance(0.05, 1 / 255),
    torch.bfloat16: Tolerance(0.05, 1 / 255),
}


def _images() -> np.ndarray:
    """Blocks of random colours, in 8 bits."""
    coarse = np.random.default_rng(0).integers(256, size=(IMAGES, 3, SIDE // 8, SIDE // 8), dtype=np.uint8)
    return coarse.repeat(8, axis=2).repeat(8, axis=3)


def training_losses(device: torch.device, precision: torch.dtype) -> np.ndarray:
    card = PriorConfig(network=PRESETS["tiny"], sde=EDM(), prediction="edm", channels=3, size=(SIDE, SIDE))
    learner = Learner(Hyperparameters(card, "edm", STEPS, IMAGES, learning_rate=0.01, seed=0), device, precision)
    learner.generator = torch.Generator()
    # fp16 would otherwise skip its first steps, while it looks for a scale that does not overflow.
    learner.set_loss_scale(64)
    return np.array([learner.step(Batch(step, 0, _images(), np.zeros(IMAGES))).item() for step in range(1, STEPS + 1)])


def restored_images(device: torch.device, precision: torch.dtype) -> np.ndarray:
    blur, clean = Blur(sigma=1), torch.from_numpy(_images()) / 255
    y = NOISE.corrupt(blur(clean, {}), np.random.default_rng(0))
    problem, prior = (
        Problem(y.to(device), blur, NOISE, {}, (3, SIDE, SIDE)),
        optimise_for_inference(load_prior(PHOTO), device, precision),
    )
    return solve(prior, problem, Auto(steps=2), seed=0, ids=range(IMAGES)).x.cpu().numpy()
