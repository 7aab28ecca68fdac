"""A picture is restored as well with unused bits, as grey in three channels, or on a blank scan."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import pipeline
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse import windows
from pipeline.inverse.operators import Blur
from pipeline.inverse.solvers import Auto
from tests.support import photograph, psnr, with_noise

CLEAN = photograph(96, 128)
GREY = CLEAN[..., 1]
NOISY_GREY = with_noise(GREY, 12)


def restored(picture, observed=None, operator=None, strength=1):
    context = WorkerContext(pipeline.load_prior("builtin:photo"), torch.device("cpu"), lambda fraction: None)
    restorer = ImageRestorer(Auto(), operator, None, {}, strength, 1, None, 0)
    result = restorer("a", np.atleast_3d(picture).transpose(2, 0, 1).copy(), observed, context)
    return result.pixels.transpose(1, 2, 0).squeeze(), result.details


def in_range(levels, white):
    return np.rint(levels / 255 * white).astype(np.uint16)


def saved_as_rgb(grey, kind):
    file = io.BytesIO()
    Image.fromarray(grey).convert("RGB").save(file, kind, quality=90)
    return np.asarray(Image.open(file))


@pytest.mark.parametrize("white", [1023, 4095, 16383])
def test_unshifted_bits_are_denoised_as_16_are_and_keep_their_range(white, monkeypatch):
    monkeypatch.setattr(windows, "SIDE", 96)
    (few, details), (full, full_details) = (restored(in_range(NOISY_GREY, each)) for each in (white, 65535))
    assert psnr(few / white * 255, GREY) > psnr(full / 257, GREY) - 0.1 > psnr(NOISY_GREY, GREY) + 2
    assert few.max() <= white == details["white_level"]
    assert details["estimated_noise"] == pytest.approx(full_details["estimated_noise"] * white / 65535, rel=0.02)


def test_a_masked_scratch_does_not_set_the_range():
    picture, observed = in_range(NOISY_GREY, 4095), np.ones(GREY.shape, bool)
    picture[40], observed[40] = 65535, False
    assert psnr(restored(picture, observed)[0] / 4095 * 255, GREY) > psnr(NOISY_GREY, GREY) + 2


def test_a_dark_picture_in_16_bits_stays_as_dark_and_may_be_deblurred_past_its_brightest_sample():
    dark = in_range(GREY, 2500)
    assert psnr(restored(dark)[0] / 2500 * 255, GREY) > 40
    down, across = np.ogrid[-24:25, -24:25]
    star = np.rint(200 + 3800 * np.exp(-(down**2 + across**2) / (2 * 1.8**2))).astype(np.uint16)
    assert restored(star, operator=Blur(sigma=1.5))[0].max() > 5000


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_grey_saved_as_rgb_is_restored_as_grey_and_stays_rgb(kind):
    picture = saved_as_rgb(NOISY_GREY, kind)
    np.testing.assert_array_equal(restored(picture)[0], np.dstack([restored(picture[..., 1])[0]] * 3))


def test_grey_saved_as_rgb_is_deblurred_as_grey():
    part, blur = NOISY_GREY[:48, :48], Blur(sigma=1)
    colour, grey = (restored(each, operator=blur)[0] for each in (np.dstack([part] * 3), part))
    np.testing.assert_array_equal(colour, np.dstack([grey] * 3))


def test_a_faint_tone_and_a_spot_of_colour_are_kept():
    toned, spotted = np.dstack([NOISY_GREY // 2] * 3), np.dstack([NOISY_GREY] * 3)
    toned[..., 0] += 2
    spotted[-8:, -8:] = 200, 40, 40
    assert np.diff(restored(toned)[0].mean(axis=(0, 1)))[0] == pytest.approx(-2, abs=0.7)
    assert restored(spotted)[0][-4, -4] == pytest.approx([200, 40, 40], abs=15)


def test_channels_that_differ_by_rounding_are_untouched_where_nothing_is_removed():
    picture = np.dstack([NOISY_GREY] * 3)
    picture[::7, ::5, 0] ^= 1
    np.testing.assert_array_equal(restored(picture, strength=0)[0], picture)


@pytest.mark.parametrize("ground", [0, 255])
def test_a_print_on_a_blank_scan_gains_as_it_does_alone_and_the_ground_stays_blank(ground):
    noisy, scan, place = with_noise(CLEAN, 12), np.full((240, 300, 3), ground, np.uint8), np.s_[21:117, 30:158]
    scan[place] = noisy
    result = restored(scan)[0]
    assert psnr(result[place], CLEAN) > psnr(restored(noisy)[0], CLEAN) - 0.5 > psnr(noisy, CLEAN) + 3
    result[place] = ground
    assert (result == ground).all()
