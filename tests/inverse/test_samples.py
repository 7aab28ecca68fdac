"""Several draws for a row: their distribution, their mean and their spread."""

import weakref
from dataclasses import replace

import pytest
import torch

from benchmarks.posterior import SHAPE, exact_draws, sliced_wasserstein
from pipeline import load_prior
from pipeline.diffusion.randomness import RowNoise
from pipeline.diffusion.sde import VP
from pipeline.errors import BadRow
from pipeline.inverse.noise import Gaussian, Poisson
from pipeline.inverse.operators import Blur, Downsample, Identity, Mask, Operator
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import DPS, Auto
from pipeline.inverse.solvers.nonlinear import fista
from pipeline.inverse.spectrum import measure_spectrum, power_like
from tests.diffusion.mixture import Mixture, gaussian, seeded
from tests.inverse.test_auto import BASIS, SPECTRUM, measure, small_problem, stationary
from tests.inverse.test_phases import photographs
from tests.inverse.test_solvers import NOISE, SATURATION, Powered, measured, moved, random_prior, run, shared_prior

PHASE = Operator.parse("fourier_magnitude")


def scripted(draw):
    """A solver whose draws are what `draw()` gives."""

    class Scripted(Auto):
        def draw(self, *arguments):
            return draw()

    return Scripted(runs=1)


def test_for_a_gaussian_prior_the_draws_have_the_posteriors_mean_and_covariance():
    spectrum = tuple(tuple(min(value, 2.0) for value in component) for component in SPECTRUM)
    problem = small_problem(Downsample(), NOISE)
    power = power_like(spectrum, problem.blank())
    matrix = problem.predict(torch.eye(90, dtype=torch.float64).reshape(90, *problem.x_shape)).flatten(1).T
    precision = BASIS @ (4 / power.flatten()).diag() @ BASIS.T + matrix.T @ matrix / 0.05**2
    mean = 0.5 + precision.inverse() @ matrix.T @ (problem.y.flatten() - 0.5 * matrix.sum(dim=1)) / 0.05**2
    x = Auto(steps=1).draw(stationary(power), VP(), problem.rows([0] * 1000), seeded(), spectrum=spectrum)
    white = (x.flatten(1) - mean) @ torch.linalg.cholesky(precision)
    assert white.mean(dim=0).abs().max() < 0.12
    assert (white.T.cov() - torch.eye(90)).abs().max() < 0.16
    assert white.var().item() == pytest.approx(1, abs=0.015)


def test_on_a_mixture_the_draws_are_near_the_posterior_and_the_estimates_are_not():
    generator = torch.Generator().manual_seed(0)
    prior = Mixture([0.5, 0.3, 0.2], 0.3 * torch.randn(3, *SHAPE, generator=generator), [0.15, 0.2, 0.1])
    images, operator = prior.draw(2000, generator)[0].float(), Downsample(filter="area")
    problem = Problem(operator((images[:1] + 1) / 2, {}), operator, NOISE, {}, SHAPE).rows([0] * 400)
    exact, spectrum = exact_draws(prior, problem, generator), measure_spectrum(images)
    draws, estimates = (way(prior, VP(), problem, seeded(), spectrum=spectrum) for way in (Auto().draw, Auto().restore))
    assert sliced_wasserstein(draws, exact) < 0.02 < sliced_wasserstein(estimates, exact)


def test_a_perturbed_descent_draws_from_the_conditioned_gaussian():
    # On [0, 1], N(0.5, 0.1²) meets y = 0.6 with noise 0.05.
    problem = Problem(torch.full((1, 1, 64, 64), 0.6), Identity(), NOISE, {}, (1, 64, 64))
    x = (fista(problem, problem.blank(), torch.tensor(0.2**2), problem.blank(), None, seeded()) + 1) / 2
    assert (x.mean().item(), x.std().item()) == pytest.approx((0.58, 500**-0.5), abs=0.002)


def test_draws_through_saturation_are_wide_only_where_it_clips():
    y = torch.tensor([0.4, 1.0]).repeat_interleave(128).reshape(1, 1, 16, 16)
    problem = Problem(y, Operator.parse({"kind": "saturation", "gain": 2}), NOISE, {}, (1, 16, 16)).rows([0] * 4)
    x = Auto().draw(gaussian((1, 16, 16), 0, 0.4), VP(), problem, seeded(), spectrum=((0.16,) * 32,))
    grid = torch.linspace(0, 1, 1001)
    for half, value in zip(x.chunk(2, dim=2), (0.4, 1.0), strict=True):
        misfit = value - problem.predict(grid.reshape(1, 1, 1, -1)).flatten()
        density = (-(((grid - 0.5) / 0.2) ** 2 + (misfit / 0.05) ** 2) / 2).softmax(0)
        mean = density @ grid
        assert half.mean().item() == pytest.approx(mean.item(), abs=0.05)
        assert half.std().item() == pytest.approx((density @ (grid - mean) ** 2).sqrt().item(), rel=0.3)


@pytest.mark.parametrize(("solver", "method"), [(Auto(steps=1), "draw"), (DPS(steps=2), "restore")])
def test_the_result_is_the_mean_and_the_deviation_of_draws_with_their_own_noise(solver, method):
    problem, shares = measured(Downsample()), []
    solution = run(problem, solver, samples=3, on_progress=shares.append)
    draw = getattr(solver, method)
    draws = torch.stack([draw(shared_prior(3), VP(), problem, RowNoise(0, "abc", "restore", n)) for n in range(3)])
    torch.testing.assert_close((solution.x, solution.spread), (draws.mean(dim=0), draws.std(dim=0)))
    torch.testing.assert_close(solution.residual, problem.residual(draws.mean(dim=0)))
    assert shares == sorted(shares)


def test_no_two_samples_share_a_run():
    assert (
        run(measured(Downsample(), rows=8), DPS(steps=2, runs=2), "abcdefgh", samples=2).spread.amax((1, 2, 3))
    ).all()


def test_one_sample_is_the_estimate():
    problem = measured(Downsample())
    solution = run(problem, Auto(steps=2), samples=1)
    assert torch.equal(solution.x, Auto(steps=2).restore(shared_prior(3), VP(), problem, RowNoise(0, "abc", "restore")))
    assert solution.spread is None


@pytest.mark.parametrize(
    ("operator", "noise"),
    [(Blur(), Gaussian(sigma=0)), (Mask(), Poisson(peak=50)), (Operator.parse("jpeg"), NOISE), (Powered(), NOISE)],
    ids=["blur", "mask", "jpeg", "linear_and_nonlinear_rows"],
)
def test_a_rows_mean_and_spread_are_the_same_alone_and_beside_nan(operator, noise):
    problem = measured(operator, (3, 8, 8), noise)
    problem.y[0], problem.tensors["power"][1] = torch.nan, 2
    together = run(problem, Auto(steps=1), samples=2)
    alone = run(problem.rows([1]), Auto(steps=1), ids="b", samples=2)
    torch.testing.assert_close((together.x[1], together.spread[1]), (alone.x[0], alone.spread[0]), atol=1 / 255, rtol=0)
    assert together.residual[0].isnan()


@pytest.mark.parametrize("operator", [SATURATION, PHASE], ids=lambda operator: operator.kind)
def test_a_nonlinear_operators_draws_fit_y_and_do_not_amplify_a_batchs_rounding(operator):
    problem = measure(photographs(16), operator, NOISE)
    prior, solver = load_prior("builtin:photo"), Auto(steps=5, runs=1)
    together = solve(prior, problem, solver, seed=0, ids="ab", samples=2)
    alone = solve(prior, problem.rows([1]), solver, seed=0, ids="b", samples=2)
    torch.testing.assert_close(together.x[1], alone.x[0], atol=1 / 255, rtol=0)
    assert together.residual.max() < 1.2


def test_with_nothing_observed_the_draws_are_the_priors():
    problem = Problem(torch.zeros(1, 1, 32, 32), Mask(), NOISE, {"mask": torch.zeros(1, 32, 32)}, (1, 32, 32))
    x = Auto(steps=1).draw(gaussian((1, 32, 32), 0, 0.4), VP(), problem, seeded(), spectrum=((0.16,) * 32,))
    assert x.std().item() == pytest.approx(0.2, rel=0.07)


def test_a_draw_does_not_read_from_the_device_but_to_check_convergence(monkeypatch):
    monkeypatch.setattr("pipeline.inverse.solvers.conditioning._any_left", lambda size, enough: True)
    monkeypatch.setattr("pipeline.inverse.solvers.conditioning._ITERATIONS", 1)
    prior, problem = random_prior().place(torch.device("meta")), moved(measured(Mask()), "meta")
    assert solve(prior, problem, Auto(steps=1), seed=0, ids="abc", samples=2).spread.is_meta


def test_no_draw_is_kept():
    problem, made, alive = measured(Identity()), [], []

    def draw():
        x = torch.rand_like(problem.y)
        made.append(weakref.ref(x))
        alive.append(sum(each() is not None for each in made))
        return x

    run(problem, scripted(draw), samples=20)
    assert max(alive) <= 2


def twins_of(x):
    return iter([x, x.flip(2, 3), torch.cat([x[:, :1].flip(2, 3), x[:, 1:]], dim=1), x.flip(2, 3)])


def test_twins_in_phase_retrieval_are_turned_before_they_are_averaged():
    x = torch.rand(3, 3, 8, 12, generator=torch.Generator().manual_seed(1))
    solution = run(replace(measured(PHASE), y=PHASE(x, {})), scripted(twins_of(x).__next__), samples=4)
    torch.testing.assert_close((solution.x, solution.spread), (x, 0 * x))


@pytest.mark.parametrize("operator", [SATURATION, Downsample(factor=8, filter="area")], ids=lambda each: each.kind)
def test_other_operators_draws_are_not_turned(operator):
    x = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(1))
    solution = run(measured(operator, (3, 8, 8)), scripted(twins_of(x).__next__), samples=2)
    torch.testing.assert_close(solution.x, (x + x.flip(2, 3)) / 2)


def test_phase_retrieval_without_padding_has_no_mean():
    with pytest.raises(BadRow, match=r"every circular shift.*samples=1"):
        run(measured(PHASE.model_copy(update={"oversampling": 1})), Auto(), samples=2)
