"""The units of y do not matter: y, the operator and the noise may be multiplied by any one factor."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pipeline import load_prior, reconstruct
from pipeline.inverse.noise import Gaussian, Grain, Poisson
from pipeline.inverse.operators import Blur, MulticoilMri, Operator
from pipeline.inverse.problem import Problem
from tests.support import crop, small_prior

X = torch.tensor(crop(0, 16, 16))
KERNEL = torch.tensor([[1.0, 2, 1], [2, 4, 2], [1, 2, 1]]) / 16
FUNCTIONS = {
    "shrinking": lambda x: F.avg_pool2d(x, 2),
    "edges": lambda x: x.diff(dim=3),
    "gamma": lambda x: x.clamp_min(1e-3) ** 0.7,
    "offset": lambda x: F.avg_pool2d(x, 2) + 0.3,
}
SOLVERS = {
    "auto": {"steps": 3},
    "sharpened": {"steps": 4, "sharpen": True},
    "dps": {"kind": "dps", "steps": 4},
    "diffpir": {"kind": "diffpir", "steps": 3},
    "daps": {"kind": "daps", "steps": 2, "ode_steps": 1, "langevin_steps": 5},
    "sde": {"kind": "sde", "steps": 4},
}


def white_like(y):
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(0))


def assert_same_at_every_scale(restore):
    expected = restore(1.0)
    for factor in (1e-6, 3.7e5):
        result = restore(factor)
        torch.testing.assert_close(result.x, expected.x, rtol=0, atol=2e-3)
        assert result.residual == pytest.approx(expected.residual, rel=0.02)
        assert result.details["flags"] == expected.details["flags"]
        assert result.details["solver"]["method"] == expected.details["solver"]["method"]


@pytest.mark.parametrize(
    ("solver", "function", "sigma"),
    [(solver, "shrinking", 0.02) for solver in SOLVERS]
    + [("auto", function, 0.01) for function in FUNCTIONS]
    + [("auto", "shrinking", 0), ("dps", "shrinking", 0)],
)
def test_every_solver_gives_the_same_picture_at_every_scale(solver, function, sigma):
    prior, measure = small_prior(), FUNCTIONS[function]
    y = measure(X[None])[0]
    y = y + sigma * white_like(y)
    keys = {"prior": prior, "x_shape": X.shape, "solver": SOLVERS[solver], "precision": "fp32"}
    assert_same_at_every_scale(lambda k: reconstruct(k * y, lambda x: k * measure(x), k * sigma, **keys))


@pytest.mark.parametrize(
    "noise",
    [Gaussian(sigma=0.005), Grain(sigma=0.04, spectrum=[[4, 3, 2, 1, 1, 0.5, 0.2, 0.1]] * 3), Poisson(peak=100), None],
    ids=["faint", "grain", "shot", "estimated"],
)
def test_the_scale_of_a_kernel_does_not_matter_to_the_photo_prior(noise):
    y = Blur()(X[None], {"kernel": KERNEL[None]})
    y = (noise or Gaussian(sigma=0.03)).corrupt(y, np.random.default_rng(0))[0]
    keys = {"prior": load_prior("builtin:photo"), "solver": {"steps": 2, "passes": 1}, "precision": "fp32"}

    def restore(k):
        scaled = Poisson(peak=noise.peak / k) if isinstance(noise, Poisson) else noise and noise.times(k)
        return reconstruct(k * y, "blur", scaled, tensors={"kernel": k * KERNEL}, **keys)

    assert_same_at_every_scale(restore)


@pytest.mark.parametrize("factor", [1e-6, 1, 1e6])
def test_a_measurement_that_no_image_explains_is_flagged_at_every_scale(factor):
    y = factor * torch.stack([X, 1 - X])
    twice = lambda x: factor * torch.stack([x, x], dim=1)  # noqa: E731
    result = reconstruct(y, twice, factor * 0.01, small_prior(), x_shape=X.shape, solver={"steps": 1})
    assert "poor_fit" in result.details["flags"]


@pytest.mark.parametrize(
    "settings", [{"kind": "blur", "sigma": 2}, "downsample", "greyscale", "bayer", "jpeg", "saturation"], ids=str
)
def test_an_operator_that_makes_a_picture_has_a_scale_of_exactly_one(settings):
    operator = Operator.parse(settings)
    assert Problem(operator(X[None], {}), operator, Gaussian(sigma=0), {}, X.shape).scale.item() == 1


def test_the_scale_of_the_coils_does_not_matter():
    tensors = MulticoilMri(coils=2).draw((1, 16, 16), {}, np.random.default_rng(0))
    y = MulticoilMri()(X[None, :1], {name: each[None] for name, each in tensors.items()})[0]

    def restore(k):
        scaled = tensors | {"sensitivities": k * tensors["sensitivities"]}
        return reconstruct(k * y, "multicoil_mri", k * 1e-4, small_prior(), tensors=scaled, solver={"steps": 1})

    assert_same_at_every_scale(restore)
