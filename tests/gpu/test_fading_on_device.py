"""The network that judges fading runs on the device."""

import numpy as np
import torch
from skimage import data

from pipeline.inverse.estimators.base import Damage
from pipeline.inverse.estimators.fading import find_fading


def test_device_finds_the_curves_that_the_cpu_does(cuda):
    y = torch.from_numpy((data.astronaut()[::4, ::4] / 255) ** (0.5, 0.85, 0.75)).permute(2, 0, 1)
    here, there = (
        find_fading(y, Damage(None, {}, None, device)).damage.findings["fading"].measures["curves"]
        for device in (torch.device("cpu"), cuda)
    )
    for dye, curve in here.items():
        np.testing.assert_allclose(there[dye], curve, atol=0.005)
