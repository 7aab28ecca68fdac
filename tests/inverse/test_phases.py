"""The start of phase retrieval."""

from dataclasses import replace

import pytest
import torch
from skimage import data
from torch.nn.functional import adaptive_avg_pool2d

from pipeline.diffusion.sde import VP
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import FourierMagnitude
from pipeline.inverse.plan import PriorFacts, StageContext
from pipeline.inverse.solvers import Auto
from pipeline.inverse.spectrum import power_like
from tests.diffusion.mixture import seeded
from tests.inverse.test_auto import SPECTRUM, measure, scenes, stationary


def photographs(side):
    whole = [torch.from_numpy(each()).permute(2, 0, 1) / 255 for each in (data.astronaut, data.coffee)]
    return torch.stack([adaptive_avg_pool2d(each, side) for each in whole])


def raar(problem, noise):
    prior = PriorFacts(VP())
    stage = Auto().plans(problem, prior)[0].stages[0]
    assert stage.name == "raar"
    return stage(StageContext(problem, None, prior, lambda purpose: noise), problem.y)


def errors(x, truth):
    """Of each row, whichever way it faces."""
    both = [(each - truth).square().mean(dim=(1, 2, 3)).sqrt() for each in (x, x.flip(2, 3))]
    return torch.minimum(*both)


@pytest.mark.parametrize(("width", "oversampling"), [(16, 2), (13, 2.1)], ids=["even", "odd"])
def test_reflections_find_a_grey_image_from_its_modulus(width, oversampling):
    truth = scenes()[2][:, :1, :, :width].expand(-1, 3, -1, -1)
    problem = measure(truth, FourierMagnitude(oversampling=oversampling), Gaussian(sigma=0))
    assert errors(raar(problem, seeded()), truth).max() < 0.3 * truth.std()


def test_the_last_digits_of_the_arithmetic_change_nothing():
    problem = measure(scenes()[2].double(), FourierMagnitude(), Gaussian(sigma=0.05))
    nudged = replace(problem, y=problem.y * (1 + 1e-14 * seeded(1)(problem.y)))
    torch.testing.assert_close(raar(nudged, seeded()), raar(problem, seeded()))


@pytest.mark.parametrize("method", ["restore", "draw"])
def test_auto_finds_most_photographs_in_one_run(method):
    truth = photographs(32).repeat(4, 1, 1, 1)
    problem = measure(truth, FourierMagnitude(), Gaussian(sigma=0.01))
    x = getattr(Auto(), method)(stationary(power_like(SPECTRUM, truth)), VP(), problem, seeded())
    # Which rows end in a false minimum differs between processors. Without the reflections, the median is above 0.13.
    assert errors(x, truth).median() < 0.09
