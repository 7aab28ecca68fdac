"""Finding the noise in a picture, and removing noise that is not white."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

import pipeline
from pipeline.diffusion.sde import EDM
from pipeline.inverse.estimators import estimate
from pipeline.inverse.estimators.base import Damage
from pipeline.inverse.noise import Gaussian, Grain
from pipeline.inverse.operators import Identity
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from pipeline.inverse.solvers.auto.denoising import unclipped
from pipeline.inverse.spectrum import dct, idct
from tests.support import photograph, psnr, with_noise

PHOTOGRAPH = photograph(256, 384)


def planes(levels):
    return torch.tensor(np.atleast_3d(levels)).permute(2, 0, 1) / 255


def estimate_noise(y, observed=None):
    return estimate(y, Damage(Identity(), {} if observed is None else {"mask": observed.float()}, None))[0].noise


def denoise(denoiser, y, grain, passes, noise):
    """For y and its grain on [-1, 1]."""
    problem = Problem((y + 1) / 2, Identity(), grain, {}, tuple(y.shape[1:]))
    return 2 * Auto(passes=passes).restore(denoiser, EDM(), problem, noise) - 1


def grainy(levels, sigma=15):
    grain, file = (
        ndimage.gaussian_filter(np.random.default_rng(0).normal(size=levels.shape), 0.7, axes=(0, 1)),
        io.BytesIO(),
    )
    Image.fromarray(with_noise(levels + sigma * grain / grain.std(), 0)).save(file, "JPEG", quality=75)
    return np.asarray(Image.open(file))


@pytest.mark.parametrize("sigma", [8, 25, 50])
@pytest.mark.parametrize("clean", [PHOTOGRAPH, PHOTOGRAPH[..., 1], PHOTOGRAPH // 2], ids=["colour", "grey", "dark"])
def test_white_noise_is_found_though_the_file_has_clipped_it(clean, sigma):
    found = estimate_noise(planes(with_noise(clean, sigma)))
    assert (found.kind, 255 * found.sigma) == ("gaussian", pytest.approx(sigma, rel=0.08))


def test_a_clean_border_and_masked_pixels_do_not_count():
    framed = np.pad(with_noise(PHOTOGRAPH, 20), ((40, 40), (40, 40), (0, 0)), constant_values=240)
    assert 255 * estimate_noise(planes(framed)).sigma == pytest.approx(20, rel=0.08)
    observed = torch.rand(256, 384, generator=torch.Generator().manual_seed(0)) > 0.7
    found = estimate_noise(torch.where(observed, planes(with_noise(PHOTOGRAPH, 20)), 1), observed)
    assert 255 * found.sigma == pytest.approx(20, rel=0.2)


def test_a_large_picture_is_measured_in_strips():
    assert 255 * estimate_noise(planes(with_noise(np.full((2100, 2500), 100), 10))).sigma == pytest.approx(10, rel=0.03)


@pytest.mark.parametrize("paper", [(250, 240, 200), (255, 255, 255), (40, 30, 20)])
@pytest.mark.parametrize(("size", "sigma"), [(10, 0), (10, 3), (14, 0), (14, 3)])
def test_small_print_without_a_margin_is_not_taken_for_noise(paper, size, sigma):
    page, ink = Image.new("RGB", (200, 200), paper), (20, 20, 90) if paper[0] > 128 else (220, 220, 200)
    for row in range(-3, 200, size + 1):
        ImageDraw.Draw(page).text((-row % 17 - 17, row), "The quick brown fox jumps over " * 2, ink, font_size=size)
    assert 255 * estimate_noise(planes(with_noise(np.asarray(page), sigma))).sigma < 2.01 + sigma


def test_tiny_pictures_and_clean_photographs_have_next_to_none():
    for size in [(1, 1), (5, 300), (24, 24), (26, 31)]:
        assert 255 * estimate_noise(planes(PHOTOGRAPH[: size[0], : size[1]])).sigma < 3
    assert 255 * estimate_noise(planes(PHOTOGRAPH)).sigma < 2.5


def test_grain_that_went_through_jpeg_is_removed_better_than_any_white_noise_would_be():
    prior, noisy, part = pipeline.load_prior("builtin:photo"), planes(grainy(PHOTOGRAPH)), np.s_[:, :128, :128]
    found = estimate_noise(noisy)

    def score(noise):
        problem = Problem(noisy[part][None], Identity(), noise, {}, (3, 128, 128))
        return psnr(
            255 * solve(prior, problem, Auto(), seed=0, ids=[0]).x[0].numpy(), 255 * planes(PHOTOGRAPH)[part].numpy()
        )

    assert found.kind == "grain"
    assert score(found) > max(score(Gaussian(sigma=sigma / 255)) for sigma in (10, 15, 20, 25))


def test_drawn_grain_has_its_spectrum():
    grain = Grain(sigma=0.1, spectrum=((8, 6, 4, 2, 1, 0.5, 0.25, 0.1),))
    power = dct(grain.corrupt(torch.zeros(4000, 1, 16, 16), np.random.default_rng(0))).square().mean(dim=0)[0]
    assert power[[0, 2, 0, 6, 15], [0, 0, 7, 8, 15]].tolist() == pytest.approx(
        [0.08, 0.08, 0.03, 0.01, 0.001], rel=0.08
    )


@pytest.mark.parametrize("passes", [1, 8])
def test_turning_and_whitening_are_undone(passes):
    y, grain = (
        torch.randn(2, 1, 9, 14, dtype=torch.float64),
        Grain(sigma=0.1, spectrum=((8, 6, 4, 2, 1, 0.5, 0.25, 0),)),
    )
    torch.testing.assert_close(denoise(lambda x, sigma: x / 2, y, grain, passes, torch.zeros_like), y / 2)


def test_the_denoiser_is_given_white_noise_of_the_level_that_it_is_told():
    grain, seen = Grain(sigma=0.1, spectrum=((8, 6, 4, 2, 1, 0.5, 0.25, 0),)), []
    y = 2 * grain.corrupt(torch.zeros(3000, 1, 8, 8), np.random.default_rng(0))
    denoise(lambda x, sigma: seen.append(x / sigma[0]) or x, y, grain, 1, torch.randn_like)
    torch.testing.assert_close(dct(seen[0]).std(dim=0).flatten()[1:], torch.ones(63), atol=0.07, rtol=0)


def test_the_shift_that_clipping_gives_a_mean_is_undone():
    levels = torch.tensor([0.0, 0.03, 0.2, 0.5, 0.9, 1.0])
    noise = 0.2 * torch.special.ndtri((torch.arange(10_000) + 0.5) / 10_000)
    means = (levels[:, None] + noise).clamp(0, 1).mean(dim=1)
    torch.testing.assert_close(unclipped(means.reshape(1, 1, 2, 3), 0.2).flatten(), levels, atol=1e-3, rtol=0)
    batch = means.reshape(1, 1, 2, 3).expand(2, 3, -1, -1).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(unclipped(batch, 0.2), levels.reshape(2, 3).expand_as(batch), atol=1e-3, rtol=0)


def test_the_dct_of_a_large_image_is_scipys():
    import scipy.fft

    x = torch.randn(1, 3, 601, 700, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(dct(x), scipy.fft.dctn(x.numpy(), axes=(1, 2, 3), norm="ortho"), atol=1e-4)
    torch.testing.assert_close(idct(dct(x)), x, atol=1e-4, rtol=0)
