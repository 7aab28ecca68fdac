"""A scan with few specks: those that are beyond doubt are filled, and what resembles them is left."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import draw

from pipeline.inverse.estimators.base import Damage
from pipeline.inverse.estimators.dust import find_dust

SIZE = (320, 400)
PLACES = [(40, 60), (70, 300), (130, 170), (200, 50), (230, 340), (280, 200)]


def sky(ground, places, shade, radius=2.2, softness=0.8, zoom=1):
    """What is filled in a sky with coarse grain and round marks, and where those are."""
    size = (SIZE[0] * zoom, SIZE[1] * zoom)
    opacity = np.zeros(size)
    for place in places:
        opacity[draw.disk(np.multiply(place, zoom), radius)] = 1
    opacity = ndimage.gaussian_filter(opacity, softness)
    grain = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=size), 0.8)
    clean = ground + np.linspace(0, 0.05, size[0])[:, None]
    scan = clean + opacity * (shade - clean) + 0.02 * grain / grain.std()
    estimate = find_dust(torch.from_numpy(scan.clip(0, 1)[None]), Damage(None, {}, None))
    observed = estimate and estimate.damage.tensors.get("mask")
    return np.zeros(size, bool) if observed is None else ~observed.numpy(), opacity


def test_a_few_white_specks_on_a_grainy_sky_are_filled():
    filled, opacity = sky(0.6, PLACES, 1)
    assert filled[opacity > 0.3].all()
    assert ndimage.binary_dilation(opacity > 0.05, iterations=3)[filled].all()


@pytest.mark.parametrize(
    "scene",
    [
        pytest.param((0.6, PLACES[:2], 1), id="the moon and a planet"),
        pytest.param((0.25, PLACES, 1), id="stars at dusk"),
        pytest.param((0.7, PLACES[:2], 0.1), id="two birds"),
        pytest.param((0.6, PLACES, 0.95, 11, 3, 3), id="small clouds"),
    ],
)
def test_what_a_sky_may_hold_is_left(scene):
    assert not sky(*scene)[0].any()
