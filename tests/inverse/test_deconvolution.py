"""The Wiener filter against dense linear algebra, and the stages for a prior that takes a profile."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import pipeline
from pipeline.diffusion.noise_profile import binned
from pipeline.inverse.noise import Gaussian, Grain
from pipeline.inverse.operators import Blur, Chain, Downsample, Identity, Mask
from pipeline.inverse.plan import PriorFacts
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from pipeline.inverse.solvers.auto.deconvolution import _extended
from pipeline.inverse.spectrum import dct
from pipeline.inverse.wiener import WienerFilter
from tests.support import photograph, psnr, with_noise

KERNEL = torch.tensor([[[0.0, 1, 2, 0], [3, 0, 0, 1], [0, 0, 2, 1]]], dtype=torch.float64) / 10
CONVOLUTIONS = [Blur(), Blur(sigma=0.8), Downsample(), Downsample(factor=3), Downsample(filter="area")]
CONVOLUTIONS += [Chain(operators=[Blur(), Downsample()]), Chain(operators=[Downsample(), Blur()])]
CLEAN = photograph(96, 128)


def filter_of(operator, side, noise=1e-3):
    frequencies = torch.fft.fftfreq(side, dtype=torch.float64)
    response = operator.frequency_response({"kernel": KERNEL}, frequencies, frequencies)
    power = 1e-3 / (frequencies[:, None].square() + frequencies.square() + 1e-3)
    return WienerFilter(response, operator.unknown_shape((1, 1, 1))[1], power[None], torch.tensor(noise))


def normal(*shape):
    return torch.from_numpy(np.random.default_rng(sum(shape)).standard_normal(shape))


def drawn(wiener, count):
    return torch.fft.ifft2(torch.fft.fft2(normal(count, *wiener.power.shape)) * wiener.power.sqrt()).real


@pytest.mark.parametrize("operator", CONVOLUTIONS, ids=str)
def test_the_declared_response_is_the_operators_away_from_the_edges(operator):
    x, inside = normal(1, 1, 48, 48), (..., slice(5, -5), slice(5, -5))
    torch.testing.assert_close(filter_of(operator, 48).measure(x)[inside], operator(x, {"kernel": KERNEL})[inside])


@pytest.mark.parametrize("operator", [Blur(), Downsample()], ids=str)
def test_the_filter_gives_the_exact_posterior_mean_from_a_part_of_the_period(operator):
    wiener, basis = filter_of(operator, 16), torch.eye(256, dtype=torch.float64).reshape(256, 1, 16, 16)
    covariance = torch.fft.ifft2(torch.fft.fft2(basis) * wiener.power).real.reshape(256, 256)
    matrix, y = wiener.measure(basis)[..., :5, :6].reshape(256, 30).T, normal(1, 1, 5, 6)
    exact = (
        covariance @ matrix.T @ torch.linalg.solve(matrix @ covariance @ matrix.T + 1e-3 * torch.eye(30), y.flatten())
    )
    torch.testing.assert_close(wiener(_extended(y, wiener, 1e-9)).flatten(), exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("operator", [Blur(sigma=1), Downsample()], ids=str)
def test_the_profile_is_that_of_the_filters_error(operator):
    wiener = filter_of(operator, 64)
    x, (sigma, profile) = drawn(wiener, 200), wiener.error(wiener.noise)
    y = wiener.measure(x)
    for error, told in (
        (wiener(1e-3**0.5 * normal(*y.shape)), sigma**2 * profile.spectrum),
        (wiener(y) - x, profile.lost),
    ):
        found = binned(dct(error).square().mean(dim=0))
        quarters = [torch.nn.functional.avg_pool2d(each, 16).flatten() for each in (found, told[0])]
        torch.testing.assert_close(*quarters, rtol=0.15, atol=0.03 * quarters[1].max().item())


def restored(y, operator, noise, tensors=None, calls=None, steps=10):
    prior = pipeline.load_prior("builtin:photo")
    if calls is not None:
        prior.network.register_forward_pre_hook(lambda _, given: calls.append(given[0][:, 0].numel()))
    y = torch.tensor(np.atleast_3d(y)).permute(2, 0, 1)[None] / 255
    problem = Problem(y, operator, noise, tensors or {}, operator.unknown_shape(tuple(y.shape[1:])))
    return 255 * solve(prior, problem, Auto(steps=steps), seed=0, ids="a").x[0].permute(1, 2, 0).numpy().clip(0, 1)


def test_a_photograph_whose_scene_goes_on_past_its_edges_is_deblurred_up_to_them():
    kernel = np.pad(np.eye(9), 1) / 9
    blurred = ndimage.convolve(CLEAN.astype(float), kernel[..., None])[16:-16, 16:-16]
    y, truth, calls = with_noise(blurred, 2), CLEAN[16:-16, 16:-16], []
    x = restored(y, Blur(), Gaussian(sigma=2 / 255), {"kernel": torch.tensor(kernel).float()[None]}, calls=calls)
    assert psnr(x, truth) > psnr(y, truth) + 5
    assert psnr(x[:8], truth[:8]) > psnr(y[:8], truth[:8]) + 2
    assert len(calls) <= 4


def test_more_steps_do_not_sharpen_too_much():
    y = with_noise(ndimage.gaussian_filter(CLEAN.astype(float), 1.6, mode="mirror", axes=(0, 1)), 2.5)
    usual, more = (restored(y, Blur(sigma=1.6), Gaussian(sigma=0.01), steps=steps) for steps in (10, 20))
    assert psnr(more, CLEAN) > psnr(usual, CLEAN) - 0.1


def test_a_kernel_that_does_not_sum_to_one_dims_the_measurement_and_not_the_result():
    y = with_noise(ndimage.uniform_filter(CLEAN / 2, (3, 3, 1), mode="mirror"), 1)
    x = restored(y, Blur(), Gaussian(sigma=1 / 255), {"kernel": torch.full((1, 3, 3), 1 / 18)})
    assert psnr(x, CLEAN) > psnr(2.0 * y, CLEAN) + 2


@pytest.mark.parametrize("channels", [3, 1])
def test_coarse_grain_is_removed_better_with_its_spectrum_than_as_white_noise(channels):
    grain = Grain(sigma=0.06, spectrum=[[12, 6, 2, 0.5, 0.1, 0.02, 0.01, 0.01]] * channels)
    clean = CLEAN[..., :channels]
    y = 255 * grain.corrupt(torch.tensor(clean).permute(2, 0, 1)[None] / 255, np.random.default_rng(0))[0].permute(
        1, 2, 0
    )
    told, white = (psnr(restored(y.numpy(), Identity(), each), clean) for each in (grain, Gaussian(sigma=0.06)))
    assert told > white + 1 > psnr(y.numpy(), clean) + 1


def test_a_speck_costs_its_surroundings_and_is_filled_as_well_as_in_the_whole_picture(monkeypatch):
    clean, observed, calls = photograph(256, 320), np.ones((256, 320), bool), []
    observed[62:67, 100:104] = observed[-3:, -3:] = False
    arguments = clean * observed[..., None], Mask(), Gaussian(sigma=0), {"mask": torch.tensor(observed)[None].float()}
    x = restored(*arguments, calls=calls)
    assert (len(calls), min(calls), max(calls) < 3 * 130**2) == (5, 3 * 126**2, True)
    np.testing.assert_allclose(x[observed], clean[observed], atol=1e-3)
    monkeypatch.setattr("pipeline.inverse.solvers.auto.constants.HOLE_CELL", 512)
    assert psnr(x[~observed], clean[~observed]) > psnr(restored(*arguments)[~observed], clean[~observed]) - 1.5


def test_each_row_of_a_batch_is_deblurred_with_its_own_kernel():
    kernels, prior = torch.stack([torch.eye(5), torch.eye(5).flip(1)]) / 5, pipeline.load_prior("builtin:photo")
    x = torch.tensor(CLEAN[:24, :32]).permute(2, 0, 1).expand(2, -1, -1, -1) / 255
    problem = Problem(x, Blur(), Gaussian(sigma=0.01), {"kernel": kernels}, (3, 24, 32))
    problem = replace(problem, y=problem.predict(x))
    together = solve(prior, problem, Auto(), seed=0, ids="ab").x
    torch.testing.assert_close(
        together[1:], solve(prior, problem.rows([1]), Auto(), seed=0, ids="b").x, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("operator", "sigma"), [(Mask(), 0.012), (Identity(), 0.0005), (Downsample(), 0), (Blur(sigma=0.8), 0)], ids=str
)
def test_a_nearly_exact_measurement_is_fitted_to_its_noise(operator, sigma):
    x, noise = torch.tensor(CLEAN[:64, :64]).permute(2, 0, 1)[None] / 255, Gaussian(sigma=sigma)
    tensors = {"mask": (normal(1, 64, 64) > 0.5).float()}
    problem = Problem(
        noise.corrupt(operator(x, tensors), np.random.default_rng(0)), operator, noise, tensors, (3, 64, 64)
    )
    assert solve(pipeline.load_prior("builtin:photo"), problem, Auto(), seed=0, ids="a").residual < 1.1


@pytest.mark.parametrize(
    ("missing", "sigma", "stages"),
    [
        (0.7, 0.004, ["fill_holes"]),
        (0.03, 0.004, ["fill_holes", "restore_observed"]),
        (0.03, 0.05, ["denoise_with_profile"]),
    ],
)
def test_faint_noise_does_not_cost_the_holes_their_passes(missing, sigma, stages):
    card, mask = pipeline.load_prior("builtin:photo").card, (torch.arange(100) >= 100 * missing).reshape(1, 10, 10)
    problem = Problem(
        torch.full((1, 3, 10, 10), 0.5), Mask(), Gaussian(sigma=sigma), {"mask": mask.float()}, (3, 10, 10)
    )
    (plan,) = Auto().plans(problem, PriorFacts(card.sde, patches=True, noise=card.noise))
    assert [stage.name for stage in plan.stages] == stages
