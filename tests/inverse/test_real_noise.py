"""Noise is measured by scale, by brightness and by region, and a JPEG's blocks by its tables."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from pydantic import ValidationError
from scipy import ndimage
from skimage import data

import pipeline
from pipeline.data.images.codec import decode_pages
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse import windows
from pipeline.inverse.estimators.base import Damage
from pipeline.inverse.estimators.noise import estimate_noise, find_noise
from pipeline.inverse.noise import Gaussian, Grain
from pipeline.inverse.operators import Identity
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers import Auto
from tests.support import photograph, psnr, with_noise

PHOTOGRAPH = photograph(256, 384)
SOFT = ndimage.gaussian_filter(PHOTOGRAPH.astype(float), (1.5, 1.5, 0))
EVEN = ((1,) * 8,)


def planes(levels):
    return torch.tensor(np.atleast_3d(levels)).permute(2, 0, 1)


def grain(shape, width):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), width, axes=(0, 1))
    return noise / noise.std()


def grainy(clean, sigma, width):
    return with_noise(clean + sigma * grain(clean.shape, width), 0)


def restored(picture, noise=None, page=None):
    context = WorkerContext(pipeline.load_prior("builtin:photo"), torch.device("cpu"), lambda fraction: None)
    restorer = ImageRestorer(Auto(passes=1), None, noise, {}, 1, 1, None, 0)
    result = restorer("a", planes(picture).numpy(), None, context, page)
    return result.pixels.transpose(1, 2, 0).squeeze(), result.details


@pytest.mark.parametrize("width", [0.6, 1.2, 2])
@pytest.mark.parametrize("clean", [SOFT, SOFT[..., 1]], ids=["colour", "grey"])
def test_grain_of_any_size_is_found_at_its_level(clean, width):
    found = find_noise(planes(grainy(clean, 10, width)), Damage(None, {}, None)).damage.findings["noise"]
    assert found.measures["levels"] == pytest.approx(10, rel=0.25)
    assert (found.left, "coarse" in found.words) == (None, width > 1)


@pytest.mark.parametrize("clean", [SOFT, SOFT[..., 1]], ids=["colour", "grey"])
def test_grain_as_wide_as_the_detail_of_a_soft_picture_is_found_roughly(clean):
    assert 7 < 255 * estimate_noise(planes(grainy(clean, 10, 3))).seen < 16


def test_coarse_grain_leaves_no_worms_in_a_sky():
    sky = np.linspace(140, 170, 192)[:, None] * np.ones(192)
    assert (restored(grainy(sky, 8, 1.8))[0] - sky).std() < 1.6


def test_shadows_with_less_grain_are_told_from_highlights_with_more():
    sigma = 2 + 12 * SOFT.mean(axis=2, keepdims=True) / 255
    noise = estimate_noise(planes(grainy(SOFT, sigma, 0.7))).noise
    dark, bright = (noise.level(torch.full((1, 3, 8, 8), each)).mean() for each in (0.12, 0.7))
    assert bright / dark > 1.7


def test_a_burnt_out_sky_does_not_hide_the_grain_below_it():
    scene = SOFT.copy()
    scene[:90] = 330
    clean, noisy = (255 / (1 + np.exp((128 - each) / 45)) for each in (scene, scene + 10 * grain(scene.shape, 0.6)))
    assert 255 * estimate_noise(planes(with_noise(noisy, 0))).seen == pytest.approx((noisy - clean).std(), rel=0.3)


def test_grain_that_grows_across_a_picture_is_found_where_it_is():
    noise = estimate_noise(planes(grainy(SOFT, np.linspace(5, 13, 384)[:, None], 0.7))).noise
    level = noise.level(planes(SOFT)[None].float() / 255)
    assert level[..., -64:].mean() / level[..., :64].mean() > 1.15


@pytest.mark.parametrize("clean", [PHOTOGRAPH, with_noise(SOFT, 0), data.grass(), data.gravel()])
def test_clean_soft_and_textured_pictures_have_nothing_to_repair(clean):
    damage = find_noise(planes(clean), Damage(None, {}, None)).damage
    assert 255 * damage.noise.sigma < 1.5
    assert all(each.left for each in damage.findings.values())


def test_masked_specks_are_not_taken_for_grain():
    noisy, specks = grainy(SOFT, 6, 1), np.zeros(SOFT.shape[:2], bool)
    specks[::13, ::11] = specks[100:130] = True
    floats = torch.where(torch.tensor(specks), torch.nan, planes(noisy) / 255)
    assert estimate_noise(floats, torch.tensor(~specks)).seen == pytest.approx(6 / 255, rel=0.2)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_jpeg_loses_its_blocks(mode):
    clean, file = Image.fromarray(PHOTOGRAPH[:128, :160]).convert(mode), io.BytesIO()
    clean.save(file, "JPEG", quality=25)
    page, blocky = next(decode_pages(file.getvalue())), np.asarray(Image.open(file))
    # Twice the example tables of ITU-T T.81, Annex K.
    assert page.jpeg_steps[:, 0, :3].tolist() == [[32, 22, 20], [34, 36, 48] if mode == "RGB" else [32, 22, 20]]
    result, details = restored(blocky, page=page)
    assert psnr(result, np.asarray(clean)) > psnr(blocky, np.asarray(clean)) + 0.7
    assert details["found"]["noise"]["words"].startswith("JPEG blocks")


def test_stated_unevenness_is_drawn_and_is_heeded():
    uneven = Grain(sigma=0.04, spectrum=EVEN, by_region=((0.1, 0.1, 0.1, 2, 2, 2),))
    clean = PHOTOGRAPH[:64, :128, 1]
    noisy = with_noise(255 * uneven.corrupt(planes(clean)[None] / 255, np.random.default_rng(0))[0, 0].numpy(), 0)
    error = noisy - clean.astype(float)
    assert [error[:, :48].std(), error[:, 80:].std()] == pytest.approx([1.06, 20], rel=0.1)
    assert psnr(restored(noisy, uneven)[0], clean) > psnr(restored(noisy, Gaussian(sigma=0.055))[0], clean) + 1


def test_a_window_has_the_level_of_its_own_part_of_the_picture(monkeypatch):
    monkeypatch.setattr(windows, "SIDE", 128)
    noise, y = Grain(sigma=0.1, spectrum=EVEN, by_region=((1, 2), (3, 6))), torch.zeros(1, 1, 256, 384)
    problem = Problem(y, Identity(), noise, {}, (1, 256, 384))
    for window in windows.windows(problem, local=True):
        part = window.of(problem, y.device)
        expected = noise.level(y)[..., window.rows.seen, window.columns.seen]
        torch.testing.assert_close(part.noise.level(part.y), expected, rtol=0.01, atol=0)


def test_even_grain_is_recorded_as_it_always_was():
    assert Grain(sigma=0.1, spectrum=EVEN).model_dump(mode="json") == {
        "kind": "grain",
        "sigma": 0.1,
        "spectrum": [[1] * 8],
    }


def test_coarse_powers_lie_at_their_frequencies():
    power = Grain(sigma=1, spectrum=EVEN, coarse=((9, 4),)).power(torch.empty(1, 1, 64, 64))
    assert power[0, 0, [1, 2, 4, 8, 40]].tolist() == pytest.approx([9, 9, 4, 1, 1])


@pytest.mark.parametrize("keys", [{"coarse": ((1, 1),) * 2}, {"by_region": ((1, 1), (1,))}, {"by_region": ((),)}])
def test_grain_of_the_wrong_shape_is_refused(keys):
    with pytest.raises(ValidationError, match=f"{next(iter(keys))} needs"):
        Grain(sigma=0.1, spectrum=EVEN, **keys)
