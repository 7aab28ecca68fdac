"""A large picture is solved window by window, and comes out as it would in one piece."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import scipy.stats
import torch

import pipeline
from pipeline.diffusion.randomness import PositionNoise
from pipeline.inverse import tiling, windows
from pipeline.inverse.noise import Gaussian, Grain
from pipeline.inverse.operators import Blur, Chain, Downsample, Identity, Mask, Operator
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import SolveJob, solve, solve_into
from pipeline.inverse.solvers import DPS, Auto
from tests.support import photograph, psnr, small_prior

CLEAN = torch.tensor(photograph(32, 320)).permute(2, 0, 1)[None] / 255
NOISE, GRAIN = Gaussian(sigma=0.03), Grain(sigma=0.04, spectrum=[[4, 3, 2, 1, 1, 0.5, 0.2, 0.1]] * 3)
KERNEL = torch.eye(7)[None] / 7
SHRUNK_AND_COMPRESSED = Chain(operators=[Downsample(), "jpeg"])
BOUNDED = [Identity(), Mask(), Blur(), Blur(sigma=1), Downsample(), Downsample(factor=4, filter="area")]
BOUNDED += [*map(Operator.parse, ("jpeg", "bayer", "greyscale", "saturation")), SHRUNK_AND_COMPRESSED]
BOUNDED += [Chain(operators=[Blur(), Downsample(), Mask()])]


def measured(operator, noise=NOISE, x=CLEAN):
    height, width = x.shape[2:]
    factor = operator.unknown_shape((1, 1, 1))[1]
    scratched = torch.arange(height // factor)[:, None] * 3 % 37 != torch.arange(width // factor) % 37
    tensors = {"kernel": KERNEL, "mask": scratched[None].float()}
    y = noise.corrupt(operator.simulate(x, tensors), np.random.default_rng(0))
    return Problem(y, operator, noise, tensors, tuple(x.shape[1:]))


@pytest.mark.parametrize("operator", BOUNDED, ids=lambda each: each.kind)
def test_an_operator_measures_a_window_as_it_does_that_part_of_the_whole_and_windows_share_y_out(operator, monkeypatch):
    monkeypatch.setattr(windows, "SIDE", 100)
    x = CLEAN.mT.repeat(1, 1, 2, 10)
    problem, count = measured(operator, x=x), 0
    problem = replace(problem, y=problem.predict(x))
    parts = windows.windows(problem, local=True)
    for window in parts:
        part = window.of(problem, torch.device("cpu"))
        own, kept = part.predict(x[..., window.rows.seen, window.columns.seen]), window.kept_of_y(part)
        torch.testing.assert_close(own[kept], part.y[kept], atol=1e-3, rtol=0)
        count += own[kept].numel()
    assert (len(parts) > 10, count) == (True, problem.y.numel())


@pytest.mark.parametrize(
    ("edition", "operator", "noise"),
    [
        (2, Identity(), GRAIN),
        (2, Mask(), NOISE),
        (2, Blur(), NOISE),
        (2, Downsample(), Gaussian(sigma=0)),
        (1, Identity(), GRAIN),
        (1, Blur(sigma=1), NOISE),
        (1, Operator.parse("jpeg"), Gaussian(sigma=0)),
    ],
    ids=lambda each: getattr(each, "kind", each),
)
def test_windows_agree_with_the_whole_to_50_db(edition, operator, noise, monkeypatch):
    monkeypatch.setattr("pipeline.inverse.solve.KEYED_NOISE_PIXELS", 0)
    prior, problem = pipeline.load_prior(f"builtin:photo@{edition}"), measured(operator, noise)
    whole = solve(prior, problem, Auto(steps=4), seed=0, ids="a")
    monkeypatch.setattr(windows, "SIDE", 160)
    shares = []
    cut = solve(prior, problem, Auto(steps=4), seed=0, ids="a", on_progress=shares.append)
    assert cut.details == whole.details | {"windows": 2}
    assert psnr(255 * cut.x.numpy(), 255 * whole.x.numpy()) > 50
    torch.testing.assert_close(cut.residual, problem.residual(cut.x), rtol=0.02, atol=0)
    assert (shares == sorted(shares), 0.5 in shares, shares[-1]) == (True, True, 1)


def test_windows_agree_at_their_corners_too_and_around_a_tear_that_fills_much_of_one(monkeypatch):
    clean, prior = (
        torch.tensor(photograph(192, 192)).permute(2, 0, 1)[None, :1] / 255,
        pipeline.load_prior("builtin:photo"),
    )
    problem = measured(Chain(operators=[Blur(sigma=0.7), Mask()]), x=clean)
    problem.tensors["mask"][:, :40, :64] = 0
    whole = solve(prior, problem, Auto(steps=4), seed=0, ids="a")
    monkeypatch.setattr(windows, "SIDE", 96)
    cut = solve(prior, problem, Auto(steps=4), seed=0, ids="a")
    assert (whole.details["method"], cut.details) == ("deconvolution", whole.details | {"windows": 4})
    assert psnr(255 * cut.x.numpy(), 255 * whole.x.numpy()) > 50


@pytest.mark.parametrize(
    ("operator", "solver", "samples"),
    [(Blur(sigma=1, boundary="circular"), Auto(steps=1), 1), (Mask(), DPS(steps=2), 1), (Identity(), Auto(steps=1), 2)],
)
def test_what_needs_the_whole_picture_gets_it(operator, solver, samples, monkeypatch):
    monkeypatch.setattr(windows, "SIDE", 16)
    problem = measured(operator, x=CLEAN[..., :16, :48])
    assert "windows" not in solve(small_prior(), problem, solver, seed=0, ids="a", samples=samples).details


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
def test_a_picture_in_its_own_depth_keeps_every_observed_pixel_and_is_never_whole_as_floats(dtype, monkeypatch):
    monkeypatch.setattr(windows, "SIDE", 64)
    problem, widths = measured(Mask(), Gaussian(sigma=0)), []
    y, observed = (problem.y * 0.987 * torch.iinfo(dtype).max).to(dtype), problem.tensors["mask"].bool()
    real = windows.to_floats
    monkeypatch.setattr(windows, "to_floats", lambda x, white: widths.append(x.shape[3]) or real(x, white))
    job = SolveJob(pipeline.load_prior("builtin:photo"), Auto(steps=1), 0, ["a"], 1, None)
    stored = replace(problem, y=y, tensors={"mask": observed})
    x = solve_into(torch.zeros_like(y), job, stored, y.device, lambda share: None, clamp=True)[0].x
    assert torch.equal(x.int() * observed, y.int())
    assert psnr(255 * x.numpy().astype(float) / torch.iinfo(dtype).max, 0.987 * 255 * CLEAN.numpy()) > 40
    assert 64 < max(widths) <= 176


def test_only_a_large_picture_gets_small_tiles_and_memory_back_around_each_pass_and_no_seam_shows(monkeypatch):
    problem = measured(Identity(), x=CLEAN.repeat(1, 1, 1, 2)[..., :600])
    calls, denoise = [], tiling.mean_and_variance
    monkeypatch.setattr(tiling, "release_freed_memory", lambda: calls.append("release"))
    monkeypatch.setattr(tiling, "mean_and_variance", lambda *given: calls.append(given[1].shape[3]) or denoise(*given))
    job = SolveJob(pipeline.load_prior("builtin:photo"), Auto(steps=1), 0, ["a"], 1, None)

    def restored():
        calls.clear()
        return solve_into(problem.blank(), job, problem, problem.y.device, lambda share: None)[0].x.numpy()

    usual = restored()
    # The second pass is transposed and shifted by a pixel.
    assert calls == [336, 312, 33, 33]
    monkeypatch.setattr(import_module("pipeline.inverse.solve"), "LARGE_PIXELS", 100)
    assert psnr(255 * restored(), 255 * usual) > 50
    assert calls[:5] == ["release", 240, 240, 216, "release"]


def noise_at(origin, size, shape, row="a"):
    return PositionNoise(0, [row], "restore", 0, origin, size)(torch.empty(1, *shape))


def test_noise_follows_the_position_also_in_a_smaller_measurement():
    whole = noise_at((0, 0), (64, 96), (3, 64, 96))
    assert torch.equal(noise_at((16, 32), (32, 48), (3, 32, 48)), whole[..., 16:48, 32:80])
    assert torch.equal(noise_at((16, 32), (32, 48), (3, 16, 24)), whole[..., 8:24, 16:40])


def test_noise_by_position_is_normal_and_independent_between_pixels_channels_calls_and_rows():
    source = PositionNoise(0, ["a", "b"], "restore", 0, (0, 0), (256, 256))
    first, second = (source(torch.empty(2, 2, 256, 256)) for _ in range(2))
    assert scipy.stats.kstest(first.flatten().numpy(), "norm").pvalue > 0.01
    assert torch.equal(first[1:], noise_at((0, 0), (256, 256), (2, 256, 256), "b"))
    planes = torch.stack([first[0, 0], first[0, 1], first[1, 0], second[0, 0]])
    spectra = torch.fft.fft2(planes)
    # Every circular shift of every pair at once. Chance alone reaches 5.3 / 256.
    correlations = torch.fft.ifft2(spectra[:, None] * spectra.conj()).real / 256**2
    correlations[..., 0, 0] -= torch.eye(4)
    assert correlations.abs().max() < 6 / 256
