import numpy as np
import pytest
import torch
from skimage.restoration import inpaint_biharmonic

import pipeline
from pipeline.data.datasets.masks import with_masks
from pipeline.errors import BadRow
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse import windows
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Blur, Downsample, Operator
from pipeline.inverse.solvers import DPS, Auto
from tests.support import photograph, psnr, with_noise
from tests.test_limits import png_header

CLEAN = photograph(96, 160)


def restored(levels, observed=None, strength=1):
    context = WorkerContext(pipeline.load_prior("builtin:photo"), torch.device("cpu"), lambda fraction: None)
    restorer = ImageRestorer(Auto(), None, None, {}, strength, 1, None, 0)
    return 255 * restorer("a", (levels / np.float32(255)).transpose(2, 0, 1), observed, context).pixels.transpose(
        1, 2, 0
    )


def test_more_strength_removes_more_and_none_leaves_the_picture():
    noisy = with_noise(CLEAN, 15)
    changes = [np.abs(restored(noisy, strength=strength) - noisy).mean() for strength in (0, 0.5, 1, 2)]
    assert changes[0] < 1e-4 < changes[1] < changes[2] < changes[3]


def test_draws_stay_near_a_picture_with_little_noise_and_equal_one_with_none():
    context = WorkerContext(pipeline.load_prior("builtin:photo"), torch.device("cpu"), lambda fraction: None)
    clean = (CLEAN[:32, :32] / np.float32(255)).transpose(2, 0, 1)
    none, little = (
        ImageRestorer(Auto(), None, Gaussian(sigma=sigma), {}, 1, 2, None, 0)("a", clean, None, context)
        for sigma in (0, 0.004)
    )
    np.testing.assert_array_equal(none.pixels, clean)
    assert not none.spread.any()
    assert psnr(255 * little.pixels, 255 * clean) > 40


def test_a_scratch_is_filled_as_well_window_by_window(monkeypatch):
    observed = np.ones(CLEAN.shape[:2], bool)
    observed[40:43] = observed[:, 62:66] = False
    damaged = CLEAN * observed[..., None]
    whole = restored(damaged, observed)
    monkeypatch.setattr(windows, "SIDE", 64)
    assert psnr(restored(damaged, observed), CLEAN) > psnr(whole, CLEAN) - 0.5 > psnr(damaged, CLEAN) + 10


def test_an_image_that_is_mostly_holes_comes_out_better_than_by_biharmonic_inpainting():
    observed = np.random.default_rng(0).random(CLEAN.shape[:2]) > 0.7
    classic = 255 * inpaint_biharmonic(CLEAN, ~observed, channel_axis=2)
    assert psnr(restored(CLEAN * observed[..., None], observed), CLEAN) > psnr(classic, CLEAN) + 0.5


@pytest.mark.parametrize(
    ("given", "used"), [("mask blur", "mask blur"), ("blur mask", "blur mask"), ("blur", "blur mask")]
)
def test_a_chain_keeps_its_order_and_a_mask_that_it_does_not_name_comes_last(given, used):
    members = [{"kind": kind, **({"sigma": 1} if kind == "blur" else {})} for kind in given.split()]
    chain = Operator.parse({"kind": "chain", "operators": members})
    context = WorkerContext(pipeline.load_prior("builtin:photo"), torch.device("cpu"), lambda fraction: None)
    restore = ImageRestorer(Auto(steps=1), chain, Gaussian(sigma=0.05), {}, 1, 1, None, 0)
    details = restore("a", np.full((3, 8, 8), 0.5, np.float32), np.eye(8) == 0, context).details
    assert [each["kind"] for each in details["operator"]["operators"]] == used.split()


@pytest.mark.parametrize(
    ("solver", "operator", "samples", "side", "refusal"),
    [
        (Auto(), Blur(sigma=2), 1, 20_000, None),
        (Auto(), Downsample(), 1, 10_000, None),
        (Auto(), None, 1, 22_400, "the limit of 500,000,000 pixels"),
        (Auto(), Downsample(), 1, 12_000, "its result would have 576,000,000 pixels"),
        (Auto(), Blur(sigma=2, boundary="circular"), 1, 10_000, "the limit is 67,108,864"),
        (Auto(), Blur(sigma=2), 2, 10_000, "the limit is 67,108,864"),
        (Auto(), None, 2, 13_000, "the limit of 150,000,000 for samples"),
        (DPS(), None, 1, 10_000, "the limit is 67,108,864"),
    ],
)
def test_limits_are_checked_from_the_header(solver, operator, samples, side, refusal):
    """The file has no pixels, so it counts as damaged once it is decoded."""
    restorer = ImageRestorer(solver, operator, None, {}, 1, samples, None, 0)
    with pytest.raises(BadRow, match=refusal or "damaged or cut short"):
        next(with_masks(png_header(side, side), None, restorer.check_size))
