"""What every solver promises through `solve`, with a real U-Net of random weights."""

import functools
import json
from dataclasses import replace
from typing import Literal

import pytest
import torch
from pydantic import TypeAdapter, ValidationError

from pipeline.diffusion.randomness import RowNoise
from pipeline.diffusion.samplers import AnySampler
from pipeline.diffusion.sde import VP
from pipeline.errors import BadRow
from pipeline.inverse.noise import Gaussian, Poisson
from pipeline.inverse.operators import Blur, Downsample, Identity, Mask, Operator
from pipeline.inverse.plan import PriorFacts
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import DAPS, DPS, AnySolver, Auto, ConditionalSDE, DiffPIR
from pipeline.inverse.solvers.nonlinear import fista
from pipeline.networks.architectures.unet import UNetArchitecture
from pipeline.networks.prior import Prior, PriorConfig
from pipeline.settings import kind_of, members
from tests.diffusion.mixture import gaussian, seeded

NOISE = Gaussian(sigma=0.05)
SATURATION = Operator.parse("saturation")
SHORT_DAPS = DAPS(steps=2, ode_steps=2, langevin_steps=3)
each_solver = pytest.mark.parametrize(
    "solver",
    [
        Auto(steps=3),
        Auto(steps=3, sharpen=True),
        DPS(steps=4),
        DPS(steps=4, step_size=0.3),
        ConditionalSDE(steps=4),
        DiffPIR(steps=2),
        SHORT_DAPS,
    ],
    ids=["auto", "sharpened", "dps", "dps_with_step_size", "sde", "diffpir", "daps"],
)


class Powered(Operator):
    kind: Literal["test_solvers_powered"] = "test_solvers_powered"
    scale: float = 1

    def __call__(self, x, tensors):
        return self.scale * x ** tensors["power"].reshape(-1, 1, 1, 1)


def random_prior(channels=3):
    card = PriorConfig(
        network=UNetArchitecture(widths=(8, 16), blocks=1, attention=(1,)),
        sde=VP(),
        prediction="edm",
        channels=channels,
        size=(8, 8),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = card.build()
        # A fresh network's last layers are zero, which would hide all the others.
        for parameter in network.parameters():
            parameter.data += 0.03 * torch.randn_like(parameter)
    return Prior(card, network).place(torch.device("cpu"))


shared_prior = functools.cache(random_prior)


def measured(operator, shape=(3, 8, 12), noise=NOISE, rows=3):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        "mask": (torch.rand(rows, *shape[1:], generator=generator) < 0.6).float(),
        "kernel": torch.rand(rows, 3, 3, generator=generator) * torch.arange(1, rows + 1).reshape(-1, 1, 1) / 9,
        "power": torch.ones(rows),
    }
    y = operator(torch.rand(rows, *shape, generator=generator), tensors)
    return Problem(y, operator, noise, tensors, shape)


def run(problem, solver, ids="abc", channels=3, seed=0, **more):
    return solve(shared_prior(channels), problem, solver, seed=seed, ids=list(ids), **more)


def moved(problem, device):
    tensors = {name: value.to(device) for name, value in problem.tensors.items()}
    return replace(problem, y=problem.y.to(device), tensors=tensors)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, Auto()),
        ({"steps": 5, "runs": 2}, Auto(steps=5, runs=2)),
        ({"step_size": 0.3}, DPS(steps=1000, step_size=0.3)),
        ({"clip": False}, DPS(clip=False)),
        ("DPS", DPS()),
        ({"kind": "DiffPIR", "zeta": 0.3}, DiffPIR(zeta=0.3)),
        ({"kind": "daps", "step_size": 5e-5}, DAPS(step_size=5e-5)),
        ({"kind": "sde", "sampler": "Heun"}, ConditionalSDE(sampler="heun")),
    ],
)
def test_the_kind_is_auto_unless_a_key_says_otherwise(given, expected):
    assert TypeAdapter(AnySolver).validate_python(given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kind": "auto", "step_size": 1}, "step_size"),
        ({"zeta": "constant"}, "needs a step_size"),
        ({"kind": "sde", "sampler": "hoyne"}, "Choose from: ancestral"),
        ({"runs": 0}, "runs"),
    ],
)
def test_settings_that_cannot_hold_are_refused(given, message):
    with pytest.raises(ValidationError, match=message):
        TypeAdapter(AnySolver).validate_python(given)


@each_solver
@pytest.mark.parametrize(
    ("operator", "noise"),
    [
        (Blur(), Gaussian(sigma=0)),
        (Mask(), Poisson(peak=50)),
        (SATURATION, NOISE),
        (Operator.parse("jpeg"), NOISE),
        (Operator.parse("fourier_magnitude"), NOISE),
    ],
    ids=["blur", "mask", "saturation", "jpeg", "phase"],
)
def test_a_row_is_the_same_alone_in_a_batch_and_beside_nan(solver, operator, noise):
    problem = measured(operator, noise=noise)
    problem.y[0] = problem.tensors["kernel"][0] = torch.nan
    together, alone = run(problem, solver), run(problem.rows([1]), solver, ids="b")
    assert (together.x[1] - alone.x[0]).abs().max() < 1 / 255
    assert together.residual[1].item() == pytest.approx(alone.residual.item(), rel=0.01)
    assert together.x[0].isnan().any()
    assert together.residual[0].isnan()


def test_a_row_keeps_its_method_beside_rows_that_need_another():
    problem = measured(Powered())
    problem.tensors["power"][1] = 2
    together = run(problem, Auto(steps=2))
    for row, (name, method) in enumerate({"a": "spectral", "b": "spectral_descent", "c": "spectral"}.items()):
        alone = run(problem.rows([row]), Auto(steps=2), ids=name)
        torch.testing.assert_close(together.x[row], alone.x[0], atol=1e-3, rtol=0)
        assert together.details["rows"][name]["method"] == alone.details["method"] == method


@pytest.mark.parametrize("solver", [DiffPIR(steps=2), SHORT_DAPS], ids=lambda each: each.kind)
def test_a_linear_row_is_not_changed_by_a_nonlinear_one_beside_it(solver):
    problem = measured(Powered())
    problem.tensors["power"][1] = 2
    torch.testing.assert_close(run(problem, solver).x[0], run(problem.rows([0]), solver, "a").x[0], atol=1e-3, rtol=0)


def test_the_seed_and_the_id_each_change_the_result():
    problem, solver = measured(Downsample(), rows=1), DPS(steps=2)
    first, again = run(problem, solver, "a").x, run(problem, solver, "a").x
    assert torch.equal(first, again)
    assert not torch.allclose(first, run(problem, solver, "b").x, atol=0.01)
    assert not torch.allclose(first, run(problem, solver, "a", seed=1).x, atol=0.01)


@each_solver
@pytest.mark.parametrize("filler", [torch.nan, 1e38])
def test_what_is_not_observed_is_ignored(solver, filler):
    problem = measured(Mask(), noise=Poisson(peak=50))
    spoilt = replace(problem, y=torch.where(problem.tensors["mask"][:, None] > 0, problem.y, filler))
    clean, other = run(problem, solver), run(spoilt, solver)
    torch.testing.assert_close((clean.x, clean.residual), (other.x, other.residual), atol=0, rtol=0)


@each_solver
@pytest.mark.parametrize(
    "problem",
    [
        measured(Identity(), noise=Gaussian(sigma=0), rows=1),
        measured(Powered(scale=0), noise=Poisson(peak=255), rows=1),
        measured(Powered(scale=100), rows=1),
        measured(Powered(scale=100), noise=Poisson(peak=255), rows=1),
        measured(Downsample(), (3, 33, 47), rows=1),
        measured(Blur(sigma=1.5), (3, 1, 1), rows=1),
        measured(SATURATION, (1, 1, 1), Gaussian(sigma=0), rows=1),
        measured(Operator.parse("jpeg"), (1, 5, 7), rows=1),
    ],
    ids=["no_noise", "no_counts", "scaled", "many_counts", "33x47", "1x1", "grey_1x1", "grey"],
)
def test_awkward_rows_stay_finite_and_keep_their_shape(solver, problem):
    solution = run(problem, solver, ids="a")
    assert solution.x.shape == (1, *problem.x_shape)
    assert solution.x.isfinite().all()
    assert solution.residual.isfinite().all()


@pytest.mark.parametrize(
    "solver",
    [Auto(steps=3), DPS(steps=4), ConditionalSDE(steps=4), DiffPIR(steps=3), SHORT_DAPS],
    ids=lambda each: each.kind,
)
def test_untuned_solvers_do_not_mind_the_units_of_y(solver):
    plain, scaled = measured(Powered()), measured(Powered(scale=100), noise=Gaussian(sigma=5))
    torch.testing.assert_close(run(plain, solver).x, run(scaled, solver).x, atol=1e-3, rtol=0)


@pytest.mark.parametrize("operator", [Identity(), Mask(), Downsample(), Blur()], ids=lambda operator: operator.kind)
@pytest.mark.parametrize(("image", "prior"), [(1, 3), (3, 1), (1, 1)])
def test_grey_and_colour_work_with_either_prior(image, prior, operator):
    problem = measured(operator, (image, 8, 12), Gaussian(sigma=0))
    x = run(problem, Auto(), channels=prior).x
    assert x.shape == (3, image, 8, 12)
    assert problem.misfit(x).abs().max() < 0.02


def test_a_grey_prior_sees_each_channel_of_each_row_alone():
    problem, solver = measured(Identity(), rows=2), DPS(steps=1, clip=False)
    (start,) = VP().along(torch.ones(1, dtype=torch.float64))
    noisy = RowNoise(0, "ab", "restore")(problem.y) / start.mu
    planes = [shared_prior(1)(noisy[:, [channel]], torch.full((2,), start.sigma)) for channel in range(3)]
    torch.testing.assert_close(run(problem, solver, "ab", channels=1).x, (torch.cat(planes, dim=1) + 1) / 2)


def test_other_channels_are_a_bad_row():
    with pytest.raises(BadRow, match="has 2 channels, but the prior has 3"):
        run(measured(Identity(), (2, 4, 4)), Auto())


def test_each_row_keeps_its_best_run():
    problem, solver, shares = measured(Downsample(), rows=6), DPS(steps=2, runs=3), []
    solution = run(problem, solver, ids="abcdef", on_progress=shares.append)
    runs = [solver.restore(shared_prior(3), VP(), problem, RowNoise(0, "abcdef", "restore", n)) for n in range(3)]
    best = torch.stack([(problem.y - problem.predict(x)).square().sum((1, 2, 3)) for x in runs]).argmin(0)
    assert len(set(best.tolist())) > 1
    torch.testing.assert_close(solution.x, torch.stack(runs)[best, range(6)])
    assert shares == sorted(shares)
    assert shares[-1] == 1


def test_details_say_what_was_used():
    details = run(measured(Operator.parse("fourier_magnitude")), DPS(steps=2)).details
    expected = {"method": "dps", "steps": 2, "runs": 4, "step_size": None, "zeta": "from_noise_levels", "kappa": 16}
    assert json.loads(json.dumps(details)).items() >= expected.items()
    details = run(measured(Downsample()), Auto(steps=1)).details
    assert details == {
        "kind": "auto",
        "method": "spectral",
        "steps": 1,
        "runs": 1,
        "spectrum": "power_law",
        "sharpen": False,
        "passes": 1,
        "plan": {
            "version": 5,
            "stages": [
                {"name": "wiener_start", "max_power": 50, "nonlinear": False, "draws": False},
                {
                    "name": "anneal",
                    "steps": 1,
                    "first_sigma": 1,
                    "last_sigma": 0.025,
                    "nonlinear": False,
                    "last_noise": 1,
                },
            ],
        },
    }


def test_auto_sharpens_with_a_large_prior_unless_it_is_told_otherwise():
    problem = measured(Downsample())
    chosen = [
        Auto(sharpen=each).plans(problem, PriorFacts(VP(), parameters=parameters))[0].record()["sharpen"]
        for parameters in (16_000_000, shared_prior(3).parameter_count())
        for each in (None, True, False)
    ]
    assert chosen == [True, True, False, False, True, False]


@pytest.mark.parametrize(
    ("noise", "level"), [(NOISE, 0.05), (Gaussian(sigma=0), 0.001), (Poisson(peak=100), (0.45 / 100) ** 0.5)]
)
def test_the_residual_is_the_misfit_over_the_noise_on_what_is_observed(noise, level):
    y = torch.tensor([[[[0.8, 9.0, 0.1]]]])
    problem = Problem(y, Mask(), noise, {"mask": torch.tensor([[[1.0, 0.0, 1.0]]])}, (1, 1, 3))
    assert problem.residual(torch.full_like(y, 0.5)).item() == pytest.approx(0.125**0.5 / level)


@pytest.mark.parametrize("sampler", [kind_of(member) for member in members(AnySampler)])
def test_the_conditional_sde_fits_y_with_every_sampler(sampler):
    prior = gaussian((1, 4, 4), mean=0, std=0.4)
    y = (prior.draw(8, torch.Generator().manual_seed(0))[0].float() + 1) / 2
    problem = Problem(y, Identity(), NOISE, {}, prior.shape)
    x = ConditionalSDE(sampler=sampler, steps=64).restore(prior, VP(), problem, seeded())
    # Ignoring y gives 5.7.
    assert problem.residual(x).mean() < 1.3


@each_solver
def test_no_step_reads_from_the_device_but_to_check_convergence(solver, monkeypatch):
    # A tensor on the meta device has no values, so any read raises.
    monkeypatch.setattr("pipeline.inverse.solvers.conditioning._any_left", lambda size, enough: True)
    monkeypatch.setattr("pipeline.inverse.solvers.conditioning._ITERATIONS", 2)
    prior, problem = random_prior().place(torch.device("meta")), measured(Mask(), noise=Poisson(peak=50))
    short = solver.model_copy(update={"steps": 1 if solver.kind in ("auto", "diffpir") else 2, "runs": 1})
    assert solve(prior, moved(problem, "meta"), short, seed=0, ids="abc").x.is_meta


def test_descent_does_not_read_from_the_device():
    problem = moved(measured(SATURATION), "meta")
    x = problem.blank()
    assert fista(problem, x, x[0], x, torch.randn_like).is_meta
