"""The default solver against Gaussian algebra done with dense matrices."""

from typing import Literal

import numpy as np
import pytest
import scipy.fft
import torch

from pipeline.diffusion.sde import DDPM, EDM, VE, VP, SubVP
from pipeline.inverse.noise import Gaussian, Grain, Poisson, PoissonGaussian
from pipeline.inverse.operators import AnyOperator, Blur, Chain, Downsample, Identity, Mask, Operator
from pipeline.inverse.plan import PriorFacts
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers import Auto
from pipeline.inverse.solvers.auto.jacobian import Denoised
from pipeline.inverse.solvers.conditioning import gaussian_posterior_mean
from pipeline.inverse.solvers.nonlinear import fista, linear_part
from pipeline.inverse.spectrum import dct, idct, natural_spectrum, power_like
from tests.diffusion.mixture import seeded

SHAPE = (3, 5, 6)
SPECTRUM = natural_spectrum(3)
POWER = power_like(SPECTRUM, torch.empty(1, *SHAPE, dtype=torch.float64)).clamp_max(2)
BASIS = torch.from_numpy(scipy.fft.dctn(np.eye(90).reshape(90, *SHAPE), axes=(1, 2, 3), norm="ortho")).flatten(1)
LINEAR = [Identity(), Blur(sigma=1.0), Downsample(), Mask(), Operator.parse("greyscale")]
NOISE = Gaussian(sigma=0.05)


class Plugged(Operator):
    """It does not say whether it is linear."""

    kind: Literal["test_auto_plugged"] = "test_auto_plugged"
    power: float = 1
    scale: float = 1
    offset: float = 0

    def __call__(self, x, tensors):
        return (self.scale * x**self.power + self.offset).flatten(1)


class Undeclared(Operator):
    """Another operator, without its transfer function."""

    kind: Literal["test_auto_undeclared"] = "test_auto_undeclared"
    inner: AnyOperator

    def __call__(self, x, tensors):
        return self.inner(x, tensors)

    def observed(self, y, tensors):
        return self.inner.observed(y, tensors)


class Declared(Undeclared):
    kind: Literal["test_auto_declared"] = "test_auto_declared"

    def transfer(self, tensors, like):
        return self.inner.transfer(tensors, like)


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.x = x.detach().numpy()
        return torch.from_numpy(context.x**3)

    @staticmethod
    def backward(context, slope):
        return torch.from_numpy(3 * context.x**2 * slope.numpy())


class OutsideTorch(Operator):
    kind: Literal["test_auto_outside_torch"] = "test_auto_outside_torch"

    def __call__(self, x, tensors):
        return _Cube.apply(x)


def stationary(power):
    """The exact denoiser of N(0, C), where C is diagonal in the DCT."""
    return lambda noisy, sigma, label=None: idct(dct(noisy) * power / (power + sigma.reshape(-1, 1, 1, 1) ** 2))


def measure(truth, operator, noise):
    generator = np.random.default_rng(0)
    rows = [operator.draw(tuple(truth.shape[1:]), {}, generator) for _ in truth]
    tensors = {name: torch.stack([row[name] for row in rows]).to(truth) for name in rows[0]}
    operator = operator.stored()
    if isinstance(operator, Mask) and not tensors:
        tensors = {"mask": torch.from_numpy(generator.random(truth[:, 0].shape) < 0.4).to(truth)}
    y = noise.corrupt(operator.simulate(truth, tensors), generator)
    return Problem(y, operator, noise, tensors, tuple(truth.shape[1:]))


def recorded(problem, sde=None, draws=False):
    return Auto().plans(problem, PriorFacts(sde or VP()), draws)[0].record()


def small_problem(operator, noise):
    return measure((idct(POWER.sqrt() * seeded(1)(POWER[None])) + 1) / 2, operator, noise)


def dense_posterior(problem, mean, power, variance):
    """m + C Aᵀ (A C Aᵀ + N)⁻¹ (y - A m), all on [0, 1]."""
    matrix = problem.predict(torch.eye(90, dtype=torch.float64).reshape(90, *SHAPE)).flatten(1).T
    covariance, mean = BASIS @ (power.flatten() / 4).diag() @ BASIS.T, mean.flatten()
    spread = matrix @ covariance @ matrix.T + (variance + 0 * problem.y).flatten().diag()
    moved = covariance @ matrix.T @ torch.linalg.solve(spread, problem.y.flatten() - matrix @ mean)
    return (mean + moved).reshape(1, *SHAPE)


def belief(sigma):
    return 0.2 * seeded(2)(POWER[None]), 1 / (1 / POWER + 1 / sigma**2)


@pytest.mark.parametrize("operator", [*LINEAR, Plugged(scale=3)], ids=lambda operator: operator.kind)
@pytest.mark.parametrize(("noise", "sigma"), [(0.2, 1.0), (0.05, 0.5), (0.0, 0.02)])
def test_conditioning_equals_the_dense_formula(operator, noise, sigma):
    problem, (mean, covariance) = small_problem(operator, Gaussian(sigma=noise)), belief(sigma)
    floor = 0.001 * getattr(operator, "scale", 1)
    expected = dense_posterior(problem, (mean + 1) / 2, covariance, max(noise, floor) ** 2)
    torch.testing.assert_close(
        (gaussian_posterior_mean(problem, mean, covariance) + 1) / 2, expected, atol=1e-3, rtol=0
    )


def test_draws_around_a_blurs_conditioned_mean_have_the_posteriors_covariance():
    problem, (mean, covariance) = small_problem(Blur(sigma=1.0), NOISE), belief(0.5)
    matrix = problem.predict(torch.eye(90, dtype=torch.float64).reshape(90, *SHAPE)).flatten(1).T / 2
    precision = BASIS @ (1 / covariance.flatten()).diag() @ BASIS.T + matrix.T @ matrix / NOISE.sigma**2
    draws = gaussian_posterior_mean(problem.rows([0] * 4000), mean.expand(4000, -1, -1, -1), covariance, seeded())
    white = draws.flatten(1) @ torch.linalg.cholesky(precision)
    torch.testing.assert_close(white.T.cov(), torch.eye(90, dtype=torch.float64), atol=0.1, rtol=0)


def test_a_blurs_power_in_the_dct_is_that_of_two_slanted_waves():
    kernel = np.random.default_rng(0).random((2, 3, 4))
    power = np.abs(np.fft.fft2(kernel, (10, 12))) ** 2
    expected = (power[:, :5, :6] + power[:, :5, -np.arange(6)]) / 2
    found = Blur().transfer({"kernel": torch.from_numpy(kernel)}, POWER[None])
    torch.testing.assert_close(found[:, 0], torch.from_numpy(expected))


BLUR = Blur(sigma=1.0)


def with_and_without_its_transfer(operator, monkeypatch):
    """The largest difference between the two solutions, and the ratio of their iterations."""
    x, calls = torch.rand(1, 3, 48, 48, generator=torch.Generator().manual_seed(0)), []
    tensors = {"mask": (x[:, 0] > 0.05).float()}
    predict, covariance = Problem.predict, power_like(SPECTRUM, x).clamp_max(0.25)
    monkeypatch.setattr(Problem, "predict", lambda self, x: calls.append(self.operator.kind) or predict(self, x))
    quick, slow = (
        gaussian_posterior_mean(
            Problem(operator(x, tensors), each, Gaussian(sigma=0.01), tensors, (3, 48, 48)), 0 * x, covariance
        )
        for each in (operator, Undeclared(inner=operator))
    )
    return (quick - slow).abs().max(), calls.count(operator.kind) / calls.count("test_auto_undeclared")


@pytest.mark.parametrize("operator", [BLUR, Downsample(), Mask(), Declared(inner=BLUR)], ids=lambda each: each.kind)
def test_an_operator_that_declares_its_transfer_is_solved_in_far_fewer_iterations(operator, monkeypatch):
    difference, iterations = with_and_without_its_transfer(operator, monkeypatch)
    assert difference <= 4e-3
    assert iterations < 1 / 2


@pytest.mark.parametrize(
    "members",
    [(BLUR, Blur(sigma=0.7)), (BLUR, Downsample()), (Downsample(), BLUR), (BLUR, Mask())],
    ids=lambda members: ", ".join(each.kind for each in members),
)
def test_a_chain_of_such_operators_is_preconditioned_too(members, monkeypatch):
    difference, iterations = with_and_without_its_transfer(Chain(operators=members), monkeypatch)
    assert difference < 2 / 255  # One level, on [-1, 1].
    assert iterations < 0.7


def test_noise_alone_is_conditioned_on_in_one_iteration(monkeypatch):
    monkeypatch.setattr("pipeline.inverse.solvers.conditioning._ITERATIONS", 1)
    problem, (mean, covariance) = small_problem(Identity(), NOISE), belief(0.5)
    expected = dense_posterior(problem, (mean + 1) / 2, covariance, 0.05**2)
    torch.testing.assert_close((gaussian_posterior_mean(problem, mean, covariance) + 1) / 2, expected)


def test_shot_noise_has_the_variance_of_each_predicted_count():
    problem, (mean, covariance) = small_problem(Identity(), PoissonGaussian(peak=30, sigma=0.02)), belief(0.5)
    expected = dense_posterior(problem, (mean + 1) / 2, covariance, (mean + 1) / 2 / 30 + 0.02**2)
    torch.testing.assert_close(
        (gaussian_posterior_mean(problem, mean, covariance) + 1) / 2, expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("operator", LINEAR, ids=lambda operator: operator.kind)
@pytest.mark.parametrize("sde", [VP(), SubVP(), VE(), EDM(sigma_min=0.1, sigma_max=0.5), DDPM()], ids=lambda s: s.kind)
@pytest.mark.parametrize("sharpen", [False, True])
def test_for_a_gaussian_prior_the_mean_result_is_the_posterior_mean(operator, sde, sharpen):
    # Every step is affine in the added noise, so noise of zero gives the mean over it.
    spectrum = tuple(tuple(min(value, 2.0) for value in component) for component in SPECTRUM)
    problem = small_problem(operator, NOISE)
    power, (lowest, highest) = power_like(spectrum, problem.blank()), sde.sigma(torch.tensor(sde.span).double())

    def denoiser(noisy, sigma):
        assert lowest * 0.999 < sigma < highest * 1.001
        return stationary(power)(noisy, sigma)

    x = Auto(sharpen=sharpen).restore(denoiser, sde, problem, torch.zeros_like, spectrum=spectrum)
    torch.testing.assert_close(x, dense_posterior(problem, problem.blank() + 0.5, power, 0.05**2), atol=1e-3, rtol=0)


def test_one_level_gives_the_mean_of_the_image_given_its_noisy_copy_and_y():
    spectrum = tuple((0.3,) * 32 for _ in range(3))
    problem, power, z = small_problem(Blur(sigma=1.0), NOISE), 0.3 + 0 * POWER, seeded()(POWER[None])
    x = Auto(steps=1).restore(stationary(power), EDM(sigma_max=0.5), problem, seeded(), spectrum=spectrum)
    noisy = 2 * dense_posterior(problem, 0.5 + 0 * z, power, 0.05**2) - 1 + 0.5 * z
    expected = dense_posterior(problem, (noisy * 0.3 / 0.55 + 1) / 2, power * 0.25 / 0.55, 0.05**2)
    torch.testing.assert_close(x, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("noise", [None, seeded()], ids=["plain", "jittered"])
def test_descent_on_a_linear_operator_reaches_the_dense_formula(noise):
    problem, (mean, covariance) = small_problem(Blur(sigma=1.0), NOISE), belief(0.15)
    expected = dense_posterior(problem, (mean + 1) / 2, covariance, 0.05**2)
    x = fista(problem, mean, covariance, mean, noise)
    torch.testing.assert_close((x + 1) / 2, expected, atol=1e-3, rtol=0)


def test_an_offset_changes_nothing():
    plain, shifted = small_problem(Plugged(), NOISE), small_problem(Plugged(offset=3), NOISE)
    torch.testing.assert_close(*(Auto().restore(stationary(POWER), VP(), each, seeded()) for each in (plain, shifted)))


def test_rounding_counts_as_noise_of_its_own_variance():
    class Rounded(Operator):
        def __call__(self, x, tensors):
            return x + ((50 * x).round() / 50 - x).detach()

    truth = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    problem = measure(truth, Rounded(kind="rounded"), Gaussian(sigma=0.01))
    part = linear_part(problem, torch.ones(3, 32, 32))
    assert part.variance(problem.y).mean().item() - 0.01**2 == pytest.approx(0.02**2 / 12, rel=0.1)


@pytest.mark.parametrize(
    ("operator", "method"),
    [
        (Blur(sigma=1.0), "spectral"),
        (Plugged(scale=100), "spectral"),
        (Plugged(offset=0.1), "spectral_linearised"),
        (Operator.parse("jpeg"), "spectral_linearised"),
        (Plugged(power=2), "spectral_descent"),
        (Plugged(power=0.5), "spectral_descent"),
        (Operator.parse({"kind": "saturation", "gain": 1}), "spectral_descent"),
        (OutsideTorch(), "spectral_descent"),
    ],
)
def test_the_method_follows_from_what_the_operator_does(operator, method):
    problem = measure(torch.full((2, 3, 8, 8), 0.4), operator, NOISE)
    assert recorded(problem)["method"] == method


@pytest.mark.parametrize("operator", [*LINEAR, Plugged(scale=100)], ids=lambda operator: operator.kind)
def test_the_operator_norm_sq_is_the_square_of_the_largest_singular_value(operator):
    problem = small_problem(operator, NOISE)
    matrix = problem.predict(torch.eye(90, dtype=torch.float64).reshape(90, *SHAPE)).flatten(1)
    assert problem.operator_norm_sq.item() == pytest.approx(torch.linalg.matrix_norm(matrix, 2).item() ** 2, rel=0.03)


def error(x, truth):
    return (x - truth).square().mean().sqrt()


def scenes():
    """A spectrum, its exact denoiser, and images that are drawn from it and stay in range."""
    spectrum = tuple(tuple(min(value, 1.0) / 2 for value in component) for component in SPECTRUM)
    power = power_like(spectrum, torch.empty(1, 3, 16, 16))
    # Without a usual colour, a Gaussian prior could say nothing about a grey image.
    tint = torch.tensor([0.2, 0.0, -0.2]).reshape(3, 1, 1)
    truth = (tint + idct(power.sqrt() * seeded(3)(power.expand(4, -1, -1, -1))) + 1) / 2
    return spectrum, lambda noisy, sigma: tint + stationary(power)(noisy - tint, sigma), truth.clamp(0, 1)


@pytest.mark.parametrize(
    ("operator", "noise"),
    [
        ("identity", Gaussian(sigma=0.2)),
        ("identity", Poisson(peak=10)),
        ({"kind": "blur", "sigma": 1.5}, Gaussian(sigma=0)),
        ({"kind": "blur", "sigma": 1.5}, NOISE),
        ("motion_blur", NOISE),
        ("downsample", NOISE),
        ("mask", Gaussian(sigma=0)),
        ("box_mask", NOISE),
        ("random_mask", PoissonGaussian(peak=255, sigma=0.01)),
        ("greyscale", NOISE),
        ("bayer", NOISE),
        ("saturation", NOISE),
        ({"kind": "jpeg", "quality": 10}, NOISE),
        ({"kind": "chain", "operators": [{"kind": "blur", "sigma": 1}, "saturation"]}, NOISE),
    ],
    ids=str,
)
def test_the_result_is_nearer_the_truth_than_the_measurement_is(operator, noise):
    spectrum, denoiser, truth = scenes()
    problem = measure(truth, Operator.parse(operator), noise)
    x = Auto().restore(denoiser, VP(), problem, seeded(), spectrum=spectrum)
    assert error(x, truth) < 0.95 * error(torch.nn.functional.interpolate(problem.y, 16), truth)


@pytest.mark.parametrize("operator", ["fourier_magnitude", Plugged(power=2), Plugged(power=0.5), OutsideTorch()])
def test_a_nonlinear_operator_is_fitted_to_about_the_noise(operator):
    spectrum, denoiser, truth = scenes()
    problem = measure(truth, Operator.parse(operator), Gaussian(sigma=0.02))
    x = Auto().restore(denoiser, VP(), problem, seeded(), spectrum=spectrum)
    assert problem.residual(x).max() < 1.5 < problem.residual(0.5 + 0 * x).min()


@pytest.mark.parametrize("sharpen", [False, True])
def test_colouring_starts_from_grey_and_adds_no_tint(sharpen):
    # Luma weighs green most, so a start that thinks colour as likely as brightness makes a bright image green.
    truth = torch.full((1, 3, 32, 32), 0.8)
    problem, denoiser = measure(truth, Operator.parse("greyscale"), NOISE), stationary(power_like(SPECTRUM, truth))
    x = Auto(sharpen=sharpen).restore(denoiser, VP(), problem, torch.zeros_like)
    assert x.mean(dim=(0, 2, 3)).tolist() == pytest.approx([0.8] * 3, abs=0.015)


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.2])
@pytest.mark.parametrize("operator", ["downsample", "random_mask", {"kind": "blur", "sigma": 1.5}], ids=str)
def test_it_beats_plain_spectral_conditioning_and_sharpening_costs_little(operator, noise):
    spectrum, denoiser, truth = scenes()
    truth = truth.repeat(4, 1, 1, 1)
    problem, z = measure(truth, Operator.parse(operator), Gaussian(sigma=noise)), seeded(5)
    power = power_like(spectrum, truth)
    x = gaussian_posterior_mean(problem, problem.blank(), power)
    for sigma in torch.linspace(1, 0.03 ** (1 / 7), 8) ** 7:
        x = gaussian_posterior_mean(problem, denoiser(x + sigma * z(x), sigma[None]), 1 / (1 / power + 1 / sigma**2))
    calm, sharp = (
        Auto(sharpen=each).restore(denoiser, VP(), problem, seeded(), spectrum=spectrum) for each in (False, True)
    )
    assert error(calm, truth) < error((x + 1) / 2, truth)
    if noise < 0.02:
        assert error(sharp, truth) < error((x + 1) / 2, truth)
    else:
        # The worst case for sharpening: a Gaussian prior has no edges to make of the noise that is added for detail.
        assert error(calm, truth) < error(sharp, truth) < 10 ** (0.5 / 20) * error((x + 1) / 2, truth)


@pytest.mark.parametrize("steps", [7, 8])
def test_little_of_the_added_noise_stays_in_the_result(steps):
    # A draw from the posterior has √2 times the error of its mean. Fresh noise at each level has about 1.2 times.
    spectrum, denoiser, truth = scenes()
    problem, solver = measure(truth, Downsample(), NOISE), Auto(steps=steps)
    x, mean = (solver.restore(denoiser, VP(), problem, z, spectrum=spectrum) for z in (seeded(), torch.zeros_like))
    assert error(x, truth) < 1.1 * error(mean, truth)


def test_the_jacobian_mends_a_covariance_that_is_too_wide():
    # With white noise for an image, every direction is alike, and so the line search finds the exact mean.
    problem, true, sigma = small_problem(Identity(), Gaussian(sigma=0.2)), 0.04 + 0 * POWER, 0.5
    noisy = 0.3 * seeded()(POWER[None])
    mean = stationary(true)(noisy, torch.tensor(sigma))
    expected = dense_posterior(problem, (mean + 1) / 2, 1 / (1 / true + 1 / sigma**2), 0.2**2)
    plain = (gaussian_posterior_mean(problem, mean, 1 / (1 / (2 * true) + 1 / sigma**2)) + 1) / 2
    mended = (Denoised(stationary(true), noisy, sigma, 2 * true, max_step=2).mean_given(problem) + 1) / 2
    assert error(mended, expected) < 0.35 * error(plain, expected)


def test_gaussian_noise_alone_takes_one_pass_and_gives_the_posterior_mean():
    problem, passes = small_problem(Identity(), NOISE), []

    def denoiser(noisy, sigma):
        passes.append(sigma.item())
        return stationary(POWER)(noisy, sigma)

    x = Auto().restore(denoiser, VP(), problem, seeded())
    torch.testing.assert_close(x, dense_posterior(problem, problem.blank() + 0.5, POWER, 0.05**2))
    assert passes == [0.1]
    methods = [recorded(problem, draws=draws)["method"] for draws in (False, True)]
    assert methods == ["denoiser", "spectral"]
    assert recorded(problem, EDM(sigma_max=0.05))["method"] == "spectral"


@pytest.mark.parametrize("sigma", [1e-4, 0.01, 0.04])
def test_noise_below_the_priors_lowest_level_takes_the_score_at_that_level(sigma):
    problem, passes = small_problem(Identity(), Gaussian(sigma=sigma)), []

    def denoiser(noisy, sigma):
        passes.append(sigma.item())
        return stationary(POWER)(noisy, sigma)

    x, y = Auto().restore(denoiser, EDM(sigma_min=0.1), problem, seeded()), 2 * problem.y - 1
    score = -idct(dct(y) / (POWER + 0.1**2))
    torch.testing.assert_close(2 * x - 1, y + (2 * sigma) ** 2 * score)
    assert passes == [pytest.approx(0.1)]


def test_faint_grain_is_not_made_worse_by_the_noise_that_fills_it_up():
    spectrum, _, truth = scenes()

    def denoiser(noisy, sigma):
        return stationary(power_like(spectrum, noisy))(noisy, sigma)

    problem = measure(truth, Identity(), Grain(sigma=0.001, spectrum=((4, 3, 2, 1, 0.5, 0.2, 0.1, 0),) * 3))
    paired, single = (Auto(passes=each).restore(denoiser, VP(), problem, seeded()) for each in (None, 1))
    assert error(paired, truth) < 1.02 * error(problem.y, truth) < error(single, truth)
    assert recorded(problem)["passes"] == 2


def test_few_photons_do_not_darken_the_image():
    spectrum, denoiser, truth = scenes()
    problem = measure(truth, Identity(), Poisson(peak=5))
    x = Auto().restore(denoiser, VP(), problem, seeded(), spectrum=spectrum)
    assert x.mean().item() == pytest.approx(truth.mean().item(), abs=0.02)
