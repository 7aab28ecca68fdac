"""A picture's noise is found whatever surrounds it, and however much of it the file has clipped."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import data

from pipeline.inverse.estimators.noise import estimate_noise
from pipeline.inverse.noise import Grain
from tests.support import photograph, with_noise

PHOTOGRAPH = photograph(192, 256)
GREY = PHOTOGRAPH[..., 1]


def level(picture):
    return 255 * estimate_noise(torch.from_numpy(np.atleast_3d(picture).copy()).permute(2, 0, 1))[0].sigma


def mounted(picture, margins, colour, sigma, angle=0):
    """Nearest-neighbour turning keeps the print's noise white."""
    padded = np.pad(picture + 1.0, (*margins, (0, 0)))
    turned = ndimage.rotate(padded, angle, reshape=False, order=0)
    return np.where(turned > 0, turned - 1, with_noise(np.full(turned.shape, colour), sigma, seed=1)).astype(np.uint8)


@pytest.mark.parametrize(
    ("margins", "colour", "sigma", "angle"),
    [
        (((32, 32), (32, 32)), (225, 225, 225), 1, 0),
        (((12, 12), (12, 12)), (90, 30, 40), 3, 0),
        (((50, 60), (45, 70)), (200, 190, 150), 2, 4),
        (((0, 0), (0, 0)), (10, 10, 10), 1, -5),
        (((0, 0), (80, 0)), (30, 60, 120), 1, 0),
        (((0, 70), (0, 50)), (254, 254, 254), 1.5, 0),
        (((40, 250), (40, 350)), (255, 255, 255), 0, 0),
        (((300, 500), (900, 40)), (0, 0, 0), 0, 0),
    ],
)
def test_a_print_has_the_same_noise_in_a_mount(margins, colour, sigma, angle):
    assert level(mounted(with_noise(PHOTOGRAPH, 12), margins, colour, sigma, angle)) == pytest.approx(12, rel=0.1)


def test_a_mount_may_lie_on_a_bed_and_bear_a_caption():
    card = mounted(with_noise(PHOTOGRAPH, 12), ((40, 70), (40, 40)), (200, 190, 150), 2.5)
    card[270:278, 100:220:3] = 20
    assert level(mounted(card, ((60, 30), (30, 90)), (20, 20, 20), 0.7)) == pytest.approx(12, rel=0.1)


@pytest.mark.parametrize("gradient", [0, 40])
@pytest.mark.parametrize("ground", ["grass", "gravel", "sand"])
def test_a_smooth_sky_over_a_textured_ground_is_not_a_mount(ground, gradient):
    texture = with_noise(np.full((200, 400), 120), 20) if ground == "sand" else getattr(data, ground)()[:200, :400]
    sky = with_noise(np.linspace(200 - gradient, 200, 150)[:, None] * np.ones(400), 1)
    assert level(np.vstack([sky, texture])) < 1.5


@pytest.mark.parametrize("tint", [(1, 0.6, 0), (1, 0.6, -0.3), (1, 0, 0)])
def test_a_clipped_channel_does_not_hide_the_noise(tint):
    clean = GREY[..., None] * np.array(tint)
    assert level(with_noise(clean, 15)) == pytest.approx(15, rel=0.1)
    assert level(with_noise(clean, 0)) < 2.5


@pytest.mark.parametrize("ground", [0, 255])
@pytest.mark.parametrize("picture", [PHOTOGRAPH, GREY], ids=["colour", "grey"])
def test_strong_noise_is_found_where_half_of_it_is_clipped(picture, ground):
    clean = picture.copy()
    clean[40:] = ground
    assert level(with_noise(clean, 50)) == pytest.approx(50, rel=0.08)


def test_fine_grain_that_is_nearly_white_counts_as_grain():
    grain = Grain(sigma=0.05, spectrum=((1.2, 1.2, 1.2, 1.2, 1.1, 1.1, 0.9, 0.45),))
    noisy = grain.corrupt(torch.full((1, 1, 256, 256), 0.5), np.random.default_rng(0))[0]
    assert estimate_noise(noisy)[0].kind == "grain"
