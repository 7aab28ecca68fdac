"""Sharpening, with a Gaussian prior whose posterior mean is known."""

import pytest
import torch

from pipeline.diffusion.sde import VP
from pipeline.inverse.noise import Gaussian, Poisson
from pipeline.inverse.operators import Blur, Downsample, Mask, Operator
from pipeline.inverse.solvers import Auto
from pipeline.inverse.solvers.auto import constants
from pipeline.inverse.spectrum import dct
from tests.diffusion.mixture import seeded
from tests.inverse.test_auto import NOISE, error, measure, scenes

SHOT = Poisson(peak=100)


def restored(problem, noise, **settings):
    spectrum, denoiser, _ = scenes()
    return Auto(sharpen=True, **settings).restore(denoiser, VP(), problem, noise, spectrum=spectrum)


@pytest.mark.parametrize("operator", [Blur(sigma=1.5), Downsample(), Mask()], ids=lambda operator: operator.kind)
def test_opposite_noises_leave_nothing_in_the_mean(operator, monkeypatch):
    monkeypatch.setattr(constants, "DETAIL_STEPS", 0)
    problem = measure(scenes()[2], operator, NOISE)
    torch.testing.assert_close(
        restored(problem, seeded(), steps=4), restored(problem, torch.zeros_like), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("operator", [Blur(sigma=1.5), Downsample()], ids=lambda operator: operator.kind)
def test_detail_goes_where_the_measurement_says_little(operator, monkeypatch):
    problem = measure(scenes()[2], operator, NOISE)
    mean, held = (restored(problem, noise) for noise in (torch.zeros_like, seeded()))
    monkeypatch.setattr(constants, "DETAIL_HELD_SIGMA", 1e-4)
    free = restored(problem, seeded())
    seen = [error(problem.predict(x), problem.predict(mean)) for x in (held, free)]
    assert seen[0] < 0.7 * seen[1]
    assert error(held, mean) > 0.7 * error(free, mean)


def test_coarse_shapes_in_a_wide_hole_stay_the_means(monkeypatch):
    problem = measure(scenes()[2].repeat(4, 1, 1, 1), Operator.parse({"kind": "box_mask", "side": 0.75}), NOISE)
    mean, held = (restored(problem, noise) for noise in (torch.zeros_like, seeded()))
    monkeypatch.setattr(constants, "DETAIL_COARSE_SIGMA", 1e4)
    held, free = (dct(x - mean)[:, 0].square().mean(dim=0) for x in (held, restored(problem, seeded())))
    assert held[:3, :3].sum() < 0.7 * free[:3, :3].sum()
    assert held[8:, 8:].sum() > 0.9 * free[8:, 8:].sum()


@pytest.mark.parametrize(
    ("noise", "last_level", "given"),
    [(NOISE, 0.1, True), (Gaussian(sigma=0.2), 0.4, True), (Gaussian(sigma=0), 0.012, False), (SHOT, 0.025, False)],
    ids=str,
)
def test_around_holes_the_last_pass_takes_y_itself_if_its_noise_is_white(noise, last_level, given):
    spectrum, denoiser, truth = scenes()
    problem, passes = measure(truth, Mask(), noise), []
    problem.y[~problem.observed] = torch.nan

    def watched(noisy, sigma):
        passes.append((noisy, sigma))
        return denoiser(noisy, sigma)

    x = Auto(sharpen=True).restore(watched, VP(), problem, seeded(), spectrum=spectrum)
    noisy, sigma = passes[-1]
    assert sigma.tolist() == pytest.approx([last_level] * len(x), rel=1e-3)
    assert torch.equal(problem.seen(noisy), problem.seen(2 * problem.y - 1)) == given
    assert x.isfinite().all()


@pytest.mark.parametrize("operator", [Blur(sigma=0.6), Mask()], ids=lambda operator: operator.kind)
def test_a_nearly_exact_measurement_is_not_spent_on_detail(operator, monkeypatch):
    truth = scenes()[2]
    problem = measure(truth, operator, Gaussian(sigma=0.005))
    refined = restored(problem, seeded())
    monkeypatch.setattr(constants, "FAINT_NOISE", 0)
    assert error(refined, truth) < 0.95 * error(restored(problem, seeded()), truth)


def test_the_last_low_level_leaves_less_noise_in_an_image_that_y_all_but_gives(monkeypatch):
    truth = scenes()[2]
    problem = measure(truth, Blur(sigma=0.5), Gaussian(sigma=0))
    halved = restored(problem, seeded())
    monkeypatch.setattr(constants, "FAINT_LAST_NOISE", 1)
    assert error(halved, truth) < 0.8 * error(restored(problem, seeded()), truth)


@pytest.mark.parametrize(
    ("operator", "noise", "last_level"),
    [
        ("downsample", Gaussian(sigma=0.02), 0.012),
        ("downsample", Gaussian(sigma=0.021), 0.025),
        ("downsample", Poisson(peak=10_000), 0.012),
        ("downsample", SHOT, 0.025),
        ("jpeg", Gaussian(sigma=0), 0.025),
    ],
    ids=str,
)
def test_lower_levels_are_for_a_linear_operator_with_faint_noise(operator, noise, last_level):
    spectrum, denoiser, truth = scenes()
    levels = []

    def watched(noisy, sigma):
        levels.append(sigma[0].item())
        return denoiser(noisy, sigma)

    problem = measure(truth.clamp(0, 1), Operator.parse(operator), noise)
    Auto(sharpen=True).restore(watched, VP(), problem, seeded(), spectrum=spectrum)
    assert levels[-1] == pytest.approx(last_level, rel=1e-3)


@pytest.mark.parametrize("noise", [NOISE, Gaussian(sigma=0)], ids=str)
@pytest.mark.parametrize(
    ("steps", "with_gradient", "without"), [(1, 2, 0), (2, 2, 1), (5, 4, 3), (10, 8, 6), (16, 20, 6)]
)
def test_the_passes_are_as_documented_and_progress_counts_the_levels(steps, with_gradient, without, noise):
    spectrum, denoiser, truth = scenes()
    passes, shares = [], []

    def counted(noisy, sigma):
        passes.append(noisy.requires_grad)
        return denoiser(noisy, sigma)

    problem = measure(truth, Downsample(), noise)
    Auto(steps=steps, sharpen=True).restore(counted, VP(), problem, seeded(), shares.append, spectrum)
    assert passes == [True] * with_gradient + [False] * without
    assert shares == [done / steps for done in range(1, steps + 1)]
