"""The reference is always the same problem stated on [0, 1], for the same weights without a range."""

import numpy as np
import pytest
import torch

import pipeline
from pipeline.errors import BadRow
from pipeline.inverse.assembly import checked_problem
from pipeline.inverse.noise import Gaussian, Poisson
from pipeline.inverse.operators import Blur, Chain, FourierMagnitude, Identity, Operator, Radon, Rescale, Saturation
from pipeline.inverse.operators.function import Function
from pipeline.networks.prior import Prior
from pipeline.units import ValueRange
from tests.support import crop, small_prior

HU, COUNTS = ValueRange(-1000, 2000), ValueRange(100, 4000)
U = torch.from_numpy(crop(5))[None]
QUICK = {"solver": {"kind": "auto", "steps": 2}, "precision": "fp32"}


def ranged(units):
    prior = small_prior()
    return Prior(prior.card.model_copy(update={"range": tuple(units)}), prior.network)


def noisy(clean, sigma):
    return clean + sigma * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("operator", "units"),
    [
        (Identity(), HU),
        (Identity(), ValueRange(1e-7, 3e-7)),
        (Blur(sigma=1), COUNTS),
        (Radon(views=8), HU),
        (lambda x: x[..., ::2] - 3 * x[..., 1::2], HU),
    ],
)
def test_a_linear_problem_in_own_units_has_the_picture_and_the_plan_that_it_has_on_the_unit_range(operator, units):
    measure = (lambda x: operator(x, {})) if isinstance(operator, Operator) else operator
    y, sigma = noisy(measure(units.from_unit(U)), 0.05 * units.width), 0.05 * units.width
    own = pipeline.reconstruct(y, operator, sigma, ranged(units), x_shape=(3, 16, 16), **QUICK)
    plain = pipeline.reconstruct(noisy(measure(U), 0.05), operator, 0.05, small_prior(), x_shape=(3, 16, 16), **QUICK)
    torch.testing.assert_close(units.to_unit(own.x), plain.x, atol=2e-3, rtol=0)
    assert own.residual == pytest.approx(plain.residual, rel=1e-2)
    assert own.details[0]["noise"] == {"kind": "gaussian", "sigma": sigma}


@pytest.mark.parametrize(("slope", "intercept"), [(1, 1000), (2e-5, 0.02)])
def test_a_sinogram_of_attenuation_gives_the_same_hounsfield_units(slope, intercept):
    radon, x = Radon(views=8), HU.from_unit(U)
    chain = Chain(operators=(Rescale(slope=slope, intercept=intercept), radon))
    of_hu = pipeline.reconstruct(noisy(radon(x, {}), 100), radon, 100, ranged(HU), **QUICK)
    y = noisy(radon(slope * x + intercept, {}), 100 * slope)
    other = pipeline.reconstruct(y, chain, 100 * slope, ranged(HU), **QUICK)
    torch.testing.assert_close(other.x, of_hu.x, atol=3, rtol=0)
    assert other.details[0]["operator"]["operators"][0]["intercept"] == intercept


def test_a_nonlinear_operator_is_applied_to_the_datas_own_values():
    y = noisy(torch.exp(-(HU.from_unit(U) + 1000) / 3000), 0.01)
    own = pipeline.reconstruct(y, lambda x: torch.exp(-(x + 1000) / 3000), 0.01, ranged(HU), **QUICK)
    plain = pipeline.reconstruct(y, lambda u: torch.exp(-u), 0.01, small_prior(), **QUICK)
    torch.testing.assert_close(HU.to_unit(own.x), plain.x, atol=2e-3, rtol=0)


@pytest.mark.parametrize("noise", [Gaussian(sigma=30), Poisson(peak=0.5)], ids=lambda each: each.kind)
@pytest.mark.parametrize("units", [COUNTS, ValueRange(0, 4000)], ids=str)
@pytest.mark.parametrize(
    "operator",
    [
        Blur(sigma=1),
        Radon(views=4),
        FourierMagnitude(),
        Chain(operators=(Rescale(slope=1 / 4000), Blur(sigma=2), Saturation(gain=1.1))),
        Function(kind="function", function=lambda x: 2 * x + 50),
    ],
    ids=lambda each: each.kind,
)
def test_the_converted_problem_has_the_likelihood_of_the_stated_one(operator, units, noise):
    y, other = operator(units.from_unit(U), {}), U.flip(2)
    problem = checked_problem(y[0], operator, noise, {}, (3, 16, 16), units=units)
    expected = (y - operator(units.from_unit(other), {})) / noise.variance(y).sqrt()
    found = problem.misfit(other) / problem.noise.variance(problem.y).sqrt()
    torch.testing.assert_close(found, expected, atol=1e-3 * expected.abs().max().item(), rtol=1e-3)


def test_an_operator_keeps_its_quick_methods_where_the_range_allows():
    def converted(operator, noise, units):
        return checked_problem(operator(units.from_unit(U), {})[0], operator, noise, {}, (3, 16, 16), units=units)

    assert converted(Identity(), Poisson(peak=1), COUNTS).operator.copies_pixels()
    assert converted(FourierMagnitude(), Gaussian(sigma=1), ValueRange(0, 50)).operator.is_modulus()
    assert not converted(FourierMagnitude(), Gaussian(sigma=1), HU).operator.is_modulus()


def test_estimated_noise_and_the_spread_are_in_the_datas_units():
    u = noisy(torch.from_numpy(crop(5, 32, 32)), 0.05)
    own = pipeline.reconstruct(HU.from_unit(u), prior=ranged(HU), samples=2, **QUICK)
    plain = pipeline.reconstruct(u, prior=small_prior(), samples=2, **QUICK)
    assert own.details["noise"]["sigma"] == pytest.approx(3000 * plain.details["noise"]["sigma"], rel=0.02)
    assert own.spread.mean().item() == pytest.approx(3000 * plain.spread.mean().item(), rel=0.02)


def test_a_measurement_in_other_units_than_the_priors_is_named():
    with pytest.raises(BadRow, match=r"of an image on \[0, 0.001\]. Give it in the units"):
        pipeline.reconstruct(U, noise=1e-5, prior=ranged(ValueRange(0, 1e-3)))


def test_the_range_is_saved_and_gives_samples_their_units(tmp_path):
    ranged(HU).save(tmp_path)
    loaded, keys = pipeline.load_prior(tmp_path), {"sampler": {"kind": "ddim", "steps": 2}}
    assert loaded.card.range == (-1000, 2000)
    assert loaded.digest() != small_prior().digest()
    assert b'"range"' not in small_prior().files()["prior.json"]
    np.testing.assert_allclose(loaded.sample(**keys), 3000 * small_prior().sample(**keys) - 1000, atol=1e-2)
