import math
import threading
from itertools import pairwise

import pytest
import torch
from pydantic import TypeAdapter
from scipy import stats
from scipy.integrate import solve_ivp

from pipeline.diffusion.denoiser import level, per_row
from pipeline.diffusion.guidance import labelled
from pipeline.diffusion.randomness import RowNoise
from pipeline.diffusion.samplers import (
    DDIM,
    Adaptive,
    Ancestral,
    AnySampler,
    DPMSolver,
    Euler,
    EulerMaruyama,
    Heun,
    PredictorCorrector,
)
from pipeline.diffusion.samplers.stochastic import ancestral_step, langevin_step
from pipeline.diffusion.sde import DDPM, EDM, VP
from pipeline.errors import Stopped
from pipeline.settings import members
from tests.diffusion.mixture import Recorded, close, doubles, each_process, gaussian, normal, seeded, three_modes

KINDS = members(AnySampler)
each_kind = pytest.mark.parametrize("kind", KINDS)
MIXTURE = three_modes()
X, Z = normal(3, *MIXTURE.shape, seed=1), normal(3, *MIXTURE.shape, seed=2)
BETAS = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
ALPHA_BARS = [1.0, *(1 - BETAS).cumprod(0).tolist()]


def end_of_walk(sampler, denoiser, sde, x, times, noise=lambda like: Z):
    *_, last = sampler.trajectory(denoiser, sde, x, times, noise)
    return last


def true_score(sde, x, t, mixture=MIXTURE):
    return mixture.score(x / sde.mu(t), sde.sigma(t)) / sde.mu(t)


def quantile_noise(count, shape):
    """Normal numbers spread more evenly than random ones, so that a deterministic sampler needs few rows."""
    uniform = torch.quasirandom.SobolEngine(math.prod(shape), scramble=True, seed=0).draw(count, dtype=torch.float64)
    return lambda like: torch.special.ndtri(uniform).reshape(count, *shape).to(like)


# The corrector's step size comes from norms over a row, which are steady only when the row has many values.
TRIALS = [
    (EulerMaruyama(steps=300), (1, 2, 2), 2000),
    (Ancestral(steps=600), (1, 2, 2), 1500),
    (PredictorCorrector(steps=300), (1, 4, 6), 600),
    (Euler(steps=200), (1, 2, 2), 1024),
    (Heun(steps=40), (1, 2, 2), 1024),
    (Adaptive(steps=2, tolerance=1e-3), (1, 2, 2), 256),
    (DDIM(steps=400), (1, 2, 2), 1024),
    (DPMSolver(steps=50), (1, 2, 2), 1024),
]
each_trial = pytest.mark.parametrize(("sampler", "shape", "count"), TRIALS, ids=[each[0].kind for each in TRIALS])


def test_every_sampler_is_on_trial():
    assert {type(sampler) for sampler, _, _ in TRIALS} == set(KINDS)


@each_process
@each_trial
def test_every_sampler_recovers_the_mixture(sampler, shape, count, sde):
    mixture = three_modes(shape)
    stochastic = isinstance(sampler, EulerMaruyama | Ancestral | PredictorCorrector)
    x = sampler.sample(
        mixture, sde, torch.zeros(count, *shape), seeded() if stochastic else quantile_noise(count, shape)
    )
    nearest = mixture.class_log_probabilities(x).argmax(1)
    for index, (weight, mean, std) in enumerate(zip(mixture.weights, mixture.means, mixture.stds, strict=True)):
        residuals = (x[nearest == index] - mean) / std
        assert len(residuals) / count == pytest.approx(weight.item(), abs=0.045)
        assert residuals.mean(0).abs().max() < 4 / math.sqrt(len(residuals))
        assert residuals.std() == pytest.approx(1, abs=0.08)


@each_process
def test_sde_and_ode_have_the_true_marginals_at_intermediate_times(sde):
    times = sde.power_grid(200)
    start = sde.start_std * normal(3000, *MIXTURE.shape, seed=1)
    paths = [list(each.trajectory(MIXTURE, sde, start, times[:160], seeded())) for each in (EulerMaruyama(), Heun())]
    for step in (70, 120, 155):
        mu, sigma = sde.mu(times[step + 1]), sde.sigma(times[step + 1])
        # The sum of a row's four values, halved, is a mixture on the line with the same widths.
        means, stds = mu * MIXTURE.means.sum(dim=(1, 2, 3)) / 2, mu * (MIXTURE.stds**2 + sigma**2).sqrt()
        by_sde, by_ode = (path[step].sum(dim=(1, 2, 3)) / 2 for path in paths)
        for values in (by_sde, by_ode):
            quantiles = torch.special.ndtr((values[:, None] - means) / stds) @ MIXTURE.weights
            assert stats.kstest(quantiles, "uniform").statistic < 0.035
        assert stats.ks_2samp(by_sde, by_ode).statistic < 0.045


@each_process
@pytest.mark.parametrize(("kind", "order"), [(Euler, 1), (DDIM, 1), (Heun, 2), (DPMSolver, 2)])
def test_ode_samplers_converge_at_their_order(sde, kind, order):
    def error(steps):
        times, start = sde.power_grid(steps + 1), sde.start_std * X
        mu, width = sde.mu(times), (0.4**2 + sde.sigma(times) ** 2).sqrt()
        exact = mu[-1] * (0.2 + (start / mu[0] - 0.2) * width[-1] / width[0])
        return (end_of_walk(kind(), gaussian(mean=0.2, std=0.4), sde, start, times) - exact).norm()

    for coarse, fine in pairwise(error(steps) for steps in (64, 128, 256)):
        assert math.log2(coarse / fine) == pytest.approx(order, abs=0.1)


@each_process
def test_ode_samplers_solve_the_literal_probability_flow_ode(sde):
    def drift(t, flat):
        t, x = doubles(t), torch.from_numpy(flat).reshape(X.shape)
        return (sde.f(t) * x - 0.5 * sde.g2(t) * true_score(sde, x, t)).flatten().numpy()

    times = sde.time(torch.logspace(0.3, -1, 400, dtype=torch.float64))
    solution = solve_ivp(drift, times[[0, -1]].tolist(), X.flatten().numpy(), rtol=1e-6, atol=1e-7)
    expected = torch.from_numpy(solution.y[:, -1]).reshape(X.shape)
    for sampler, tolerance in ((Euler(), 1e-2), (DDIM(), 1e-2), (Heun(), 5e-4), (DPMSolver(), 5e-4)):
        close(end_of_walk(sampler, MIXTURE, sde, X, times), expected, tolerance)
    close(end_of_walk(Adaptive(tolerance=1e-6), MIXTURE, sde, X, times[[0, -1]]), expected, 5e-4)


@each_process
def test_an_euler_maruyama_step_is_the_literal_formula(sde):
    times = sde.time(doubles(0.8, 0.7))
    t, dt = times[0], times[1] - times[0]
    expected = X + (sde.f(t) * X - sde.g2(t) * true_score(sde, X, t)) * dt + (sde.g2(t) * dt.abs()).sqrt() * Z
    close(end_of_walk(EulerMaruyama(), MIXTURE, sde, X, times), expected)


def chain_step(step, earlier):
    """DDPM's quantities for a step from X, as its paper names them."""
    bar, bar_earlier = ALPHA_BARS[step], ALPHA_BARS[earlier]
    eps = -math.sqrt(1 - bar) * true_score(DDPM(), X, doubles(step / 1000))
    x0 = (X - math.sqrt(1 - bar) * eps) / math.sqrt(bar)
    return bar, bar_earlier, bar / bar_earlier, 1 - bar / bar_earlier, eps, x0


@pytest.mark.parametrize(("step", "earlier"), [(1000, 999), (200, 199), (2, 1), (300, 250)])
def test_the_ancestral_step_is_both_of_ddpms_forms(step, earlier):
    bar, bar_earlier, alpha, beta, eps, x0 = chain_step(step, earlier)
    noise = math.sqrt(beta * (1 - bar_earlier) / (1 - bar)) * Z
    found = end_of_walk(Ancestral(), MIXTURE, DDPM(), X, doubles(step, earlier) / 1000)
    close(found, (math.sqrt(alpha) * (1 - bar_earlier) * X + math.sqrt(bar_earlier) * beta * x0) / (1 - bar) + noise)
    close(found, (X - beta / math.sqrt(1 - bar) * eps) / math.sqrt(alpha) + noise)


MIX = torch.special.ndtr(normal(*X.shape, seed=3))


@pytest.mark.parametrize(
    ("variance", "earlier", "learned", "share_of_large"),
    [
        ("small", 9, None, 0),
        ("large", 9, None, 1),
        ("large", 5, None, 0),
        ("large", 9, MIX, MIX),
        ("small", 5, MIX, MIX),
    ],
    ids=["small", "large", "large-but-skipping", "learned", "learned-and-skipping"],
)
def test_the_ancestral_variance_is_fixed_or_learned_as_the_prior_says(variance, earlier, learned, share_of_large):
    bar, bar_earlier, alpha, beta, eps, _ = chain_step(10, earlier)
    small = beta * (1 - bar_earlier) / (1 - bar)
    log_variance = torch.as_tensor(share_of_large * doubles(beta).log() + (1 - share_of_large) * math.log(small))
    found = end_of_walk(
        Ancestral(), Recorded(MIXTURE, learned), DDPM(variance=variance), X, doubles(10, earlier) / 1000
    )
    close(found, (X - beta / math.sqrt(1 - bar) * eps) / math.sqrt(alpha) + (log_variance / 2).exp() * Z)


def test_an_ancestral_step_to_level_zero_returns_the_estimate():
    close(ancestral_step(X, 2 * X, 0.5, 0.0, MIX, Z), 2 * X)


@pytest.mark.parametrize("eta", [0, 0.4, 1])
def test_a_ddim_step_is_the_literal_formula(eta):
    bar, bar_earlier, _, beta, eps, x0 = chain_step(300, 200)
    spread = eta * math.sqrt((1 - bar_earlier) / (1 - bar) * beta)
    expected = math.sqrt(bar_earlier) * x0 + math.sqrt(1 - bar_earlier - spread**2) * eps + spread * Z
    close(end_of_walk(DDIM(eta=eta), MIXTURE, DDPM(), X, doubles(0.3, 0.2)), expected)


def test_dpm_solver_steps_are_the_literal_formula():
    sde, times = VP(), doubles(0.5, 0.3, 0.25)
    mu, gamma, h = sde.mu(times), sde.gamma(times), -sde.sigma(times).log().diff()
    first = MIXTURE(X / mu[0], gamma[0] / mu[0])
    x = gamma[1] / gamma[0] * X - mu[1] * torch.expm1(-h[0]) * first
    r = h[0] / h[1]
    mixed = (1 + 1 / (2 * r)) * MIXTURE(x / mu[1], gamma[1] / mu[1]) - first / (2 * r)
    close(
        end_of_walk(DPMSolver(), MIXTURE, sde, X, times), gamma[2] / gamma[1] * x - mu[2] * torch.expm1(-h[1]) * mixed
    )


def test_the_corrector_takes_its_step_size_from_each_rows_norms():
    times = doubles(0.3, 0.25)
    predicted = end_of_walk(Ancestral(), MIXTURE, VP(), X, times)
    found = end_of_walk(PredictorCorrector(snr=0.1), MIXTURE, VP(), X, times)
    for x, s, z, corrected in zip(predicted, true_score(VP(), predicted, times[1]), Z, found, strict=True):
        size = 2 * (0.1 * z.norm() / s.norm()) ** 2
        close(corrected, x + size * s + (2 * size).sqrt() * z)


def test_the_corrector_stays_close_where_the_score_is_zero():
    close(langevin_step(lambda noisy, sigma: noisy, X, 0.5, 0.16, Z), X + math.sqrt(2) * 0.5 * Z)


@each_process
@each_kind
@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_few_steps_are_finite_and_not_constant(sde, kind, steps):
    x = kind(steps=steps).sample(MIXTURE, sde, torch.zeros(3, *MIXTURE.shape), seeded())
    assert x.isfinite().all()
    assert (x.std(dim=0) > 0).all()
    assert (x.flatten(1).std(dim=1) > 0).all()


@each_kind
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 33, 47)])
def test_samples_have_the_shape_and_type_asked_for(kind, shape):
    x = kind(steps=4).sample(gaussian(shape), VP(), torch.zeros(2, *shape), seeded())
    assert (x.shape, x.dtype) == ((2, *shape), torch.float32)
    assert x.isfinite().all()


@each_process
@pytest.mark.parametrize("sampler", [Heun(), DPMSolver(), Euler(), Adaptive()], ids=lambda each: each.kind)
def test_default_ode_steps_come_close_to_the_exact_image_with_every_process(sde, sampler):
    end = doubles(sde.span[1])
    exact = 0.2 + (sde.start_std * X / sde.mu(end) - 0.2) * 0.4 / (0.4**2 + sde.sigma(end) ** 2).sqrt()
    found = sampler.sample(gaussian(mean=0.2, std=0.4), sde, X, lambda like: X)
    assert (found - exact).norm() < 0.08 * (exact - 0.2).norm()


@each_kind
def test_a_row_is_sampled_the_same_alone_and_in_a_batch(kind):
    def sample(rows):
        denoiser = labelled(MIXTURE, torch.tensor(rows) % 3, guidance=0.5)
        like = torch.zeros(len(rows), *MIXTURE.shape, dtype=torch.float64)
        return kind(steps=12).sample(denoiser, VP(), like, RowNoise(0, rows, "sample"))

    close(sample([5])[0], sample(list(range(8)))[5])


@each_kind
def test_a_row_that_is_not_finite_leaves_its_neighbours_untouched(kind):
    def sample(fault):
        def denoiser(noisy, sigma, label=None):
            return MIXTURE(noisy, sigma) + per_row(doubles(0, fault, 0))

        return kind(steps=6).sample(denoiser, VP(), X, seeded())

    spoilt = sample(math.nan)
    assert spoilt[1].isnan().all()
    close(spoilt[[0, 2]], sample(0)[[0, 2]])


def shrink(noisy, sigma, label=None):
    return noisy / (1 + per_row(sigma) ** 2)


@each_process
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind is not Adaptive])
def test_fixed_steps_never_read_from_the_device(sde, kind):
    """Tensors on the meta device have no values, so any read raises."""
    like = torch.empty(2, 3, 4, 4, device="meta")
    assert kind(steps=3).sample(Recorded(shrink, mix=like), sde, like).is_meta


@pytest.mark.parametrize(
    ("kind", "passes"),
    [
        (EulerMaruyama, 18),
        (Ancestral, 18),
        (PredictorCorrector, 35),
        (Euler, 18),
        (Heun, 35),
        (DDIM, 18),
        (DPMSolver, 18),
    ],
)
def test_steps_cost_the_stated_passes_and_report_progress(kind, passes):
    denoiser, shares = Recorded(MIXTURE), []
    kind(steps=18).sample(denoiser, DDPM(), X, seeded(), shares.append)
    assert len(denoiser.calls) == passes
    assert shares == pytest.approx([done / 18 for done in range(1, 18)])


def test_the_last_step_returns_the_estimate_of_x0():
    close(Heun(steps=1).sample(MIXTURE, EDM(), X, lambda like: X), MIXTURE(80 * X, level(X, 80)))


def test_adaptive_steps_follow_the_tolerance():
    times, errors, passes = doubles(80, 0.002), [], []
    exact = 0.2 + (80 * X - 0.2) * math.hypot(0.4, 0.002) / math.hypot(0.4, 80)
    for tolerance in (1e-3, 1e-5, 1e-7):
        denoiser = Recorded(gaussian(mean=0.2, std=0.4))
        found = end_of_walk(Adaptive(tolerance=tolerance), denoiser, EDM(), 80 * X, times)
        errors.append((found - exact).abs().max() / tolerance)
        passes.append(len(denoiser.calls))
    assert max(errors) < 20
    assert passes[0] < passes[1] < passes[2]


def assert_threads_end(before):
    for thread in set(threading.enumerate()) - before:
        if type(thread).__module__ == Adaptive.__module__:
            thread.join(10)
            assert not thread.is_alive()


def test_an_unreachable_tolerance_stops_with_a_remedy():
    before, noise = set(threading.enumerate()), seeded()
    with pytest.raises(Stopped, match=r"sampler\.tolerance=1e-08 in 2,000 passes\. Raise"):
        Adaptive(tolerance=1e-8).sample(lambda noisy, sigma: noise(noisy), EDM(), X, noise)
    assert_threads_end(before)


def test_an_error_in_the_denoiser_leaves_no_adaptive_solver_behind():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        Adaptive().sample(lambda noisy, sigma: 1 / 0, EDM(), X, seeded())
    assert_threads_end(before)


@pytest.mark.parametrize(
    ("written", "sampler"),
    [
        ({}, Ancestral()),
        ("Heun", Heun()),
        ({"kind": "ddim", "eta": 0.5}, DDIM(eta=0.5)),
        ({"kind": "DPMPP_2M", "steps": 9}, DPMSolver(steps=9)),
        (Adaptive(), Adaptive()),
    ],
)
def test_a_sampler_is_chosen_by_its_kind(written, sampler):
    assert TypeAdapter(AnySampler).validate_python(written) == sampler
