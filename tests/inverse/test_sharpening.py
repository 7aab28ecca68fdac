"""Sharpening, with a Gaussian prior whose posterior mean is known."""

import pytest
import torch

from pipeline.diffusion.sde import VP
from pipeline.inverse.operators import Blur, Downsample, Mask
from pipeline.inverse.solvers import Auto, sharpening
from tests.diffusion.mixture import seeded
from tests.inverse.test_auto import NOISE, error, measure, scenes


def restored(problem, noise, **settings):
    spectrum, denoiser, _ = scenes()
    return Auto(sharpen=True, **settings).restore(denoiser, VP(), problem, noise, spectrum=spectrum)


@pytest.mark.parametrize("operator", [Blur(sigma=1.5), Downsample(), Mask()], ids=lambda operator: operator.kind)
def test_opposite_noises_leave_nothing_in_the_mean(operator, monkeypatch):
    monkeypatch.setattr(sharpening, "_MOST_DETAIL_LEVELS", 0)
    problem = measure(scenes()[2], operator, NOISE)
    torch.testing.assert_close(
        restored(problem, seeded(), steps=4), restored(problem, torch.zeros_like), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("operator", [Blur(sigma=1.5), Downsample(), Mask()], ids=lambda operator: operator.kind)
def test_detail_goes_where_the_measurement_says_little(operator, monkeypatch):
    problem = measure(scenes()[2], operator, NOISE)
    mean, held = (restored(problem, noise) for noise in (torch.zeros_like, seeded()))
    monkeypatch.setattr(sharpening, "_HELD_LEVEL", 1e-4)
    free = restored(problem, seeded())
    seen = [error(problem.predict(x), problem.predict(mean)) for x in (held, free)]
    assert seen[0] < 0.7 * seen[1]
    assert error(held, mean) > 0.7 * error(free, mean)


@pytest.mark.parametrize(
    ("steps", "with_gradient", "without"), [(1, 2, 0), (2, 2, 1), (5, 4, 3), (10, 8, 6), (16, 20, 6)]
)
def test_the_passes_are_as_documented_and_progress_counts_the_levels(steps, with_gradient, without):
    spectrum, denoiser, truth = scenes()
    passes, shares = [], []

    def counted(noisy, sigma):
        passes.append(noisy.requires_grad)
        return denoiser(noisy, sigma)

    problem = measure(truth, Downsample(), NOISE)
    Auto(steps=steps, sharpen=True).restore(counted, VP(), problem, seeded(), shares.append, spectrum)
    assert passes == [True] * with_gradient + [False] * without
    assert shares == [done / steps for done in range(1, steps + 1)]
