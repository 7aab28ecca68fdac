"""Functions and plugins as a researcher would first write them."""

from typing import Literal

import numpy as np
import pytest
import torch

import pipeline
from pipeline import BadRow, Refused
from pipeline.inverse.estimators import Estimator
from pipeline.inverse.noise import Noise
from pipeline.inverse.operators import Blur
from pipeline.inverse.solvers import Solver
from tests.support import crop, small_prior

PRIOR, X = small_prior(), torch.tensor(np.stack([crop(0, 8, 8), crop(5, 8, 8)]))
MATRIX = torch.randn(40, 64, generator=torch.Generator().manual_seed(0)) / 8


def quick(y, operator=None, **more):
    given = {"noise": 0.05, "prior": PRIOR, "solver": {"kind": "dps", "steps": 3}, "precision": "fp32"}
    return pipeline.reconstruct(y, operator, **given | more).x


@pytest.fixture(autouse=True)
def _forget_kinds():
    before = [(family.kinds, set(family.kinds)) for family in (Solver, Noise, Estimator)]
    yield
    for kinds, known in before:
        for kind in kinds.keys() - known:
            del kinds[kind]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: MATRIX @ x.ravel(),
        lambda x: MATRIX.double() @ x.t().t().ravel(),
        lambda x: MATRIX @ x.mul_(1).view(64),
    ],
)
def test_a_function_of_one_image_gives_what_that_of_a_batch_does(function):
    y = X[:, 0].flatten(1) @ MATRIX.T
    expected = quick(y, lambda x: x.flatten(1) @ MATRIX.T, x_shape=(8, 8))
    torch.testing.assert_close(quick(y, function, x_shape=(8, 8)), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(quick(y[0], function, x_shape=(8, 8)), expected[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("spoil", [lambda x: x[:, :1], lambda x: x[0], lambda x: None])
def test_a_solver_that_returns_something_else_than_the_images_is_refused(spoil):
    class Careless(Solver):
        kind: Literal["careless"] = "careless"
        steps: int = 1

        def restore(self, denoiser, sde, problem, noise, on_progress, spectrum):
            return spoil(problem.y)

    with pytest.raises(Refused, match=r'"careless" returns .* \[2, 3, 8, 8\]'):
        quick(X, solver="careless")


def test_a_kind_that_lacks_its_method_and_an_estimator_without_a_confidence_are_refused():
    class Unfinished(Noise):
        kind: Literal["unfinished"] = "unfinished"

    class Unsure(Estimator):
        kind: Literal["unsure"] = "unsure"

        def __call__(self, y, damage):
            return damage

    with pytest.raises(Refused, match="lacks the method variance"):
        quick(X, noise="unfinished")
    with pytest.raises(Refused, match=r"Return Estimate\(damage, confidence\)"):
        quick(X, estimators=["unsure"])


@pytest.mark.parametrize("variance", [0.01, torch.full((3, 1, 1), 0.01, dtype=torch.float64)])
def test_a_noise_model_may_give_one_number_or_one_for_each_channel(variance):
    class Level(Noise):
        kind: Literal["level"] = "level"
        whole: bool = False

        def variance(self, y):
            return torch.full_like(y, 0.01) if self.whole else variance

    solver = {"steps": 1, "sharpen": True}
    expected = quick(X, noise=Level(whole=True), solver=solver)
    torch.testing.assert_close(quick(X, noise="level", solver=solver), expected)
    noisy = Level().corrupt(X, np.random.default_rng(0))
    assert (noisy.dtype, float((noisy - X).std())) == (X.dtype, pytest.approx(0.1, rel=0.15))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quick(X, Blur), "Give an instance"),
        (lambda: quick(X, {"kind": "blur", "kernel": np.ones((3, 3))}), 'as tensors={"kernel"'),
        (lambda: quick(X, lambda x: x * torch.ones(2, 5)), "the operator fails on images of"),
        (lambda: pipeline.load_prior(PRIOR), "was given a Prior"),
    ],
)
def test_a_likely_slip_gets_a_sentence(call, message):
    with pytest.raises((BadRow, Refused), match=message):
        call()


def test_sparse_tensors_and_numpys_integers_are_taken():
    torch.testing.assert_close(
        quick(X, tensors={"mask": torch.eye(8).to_sparse()}), quick(X, tensors={"mask": np.eye(8)})
    )
    assert PRIOR.sample(size=np.int64(8), sampler={"steps": 1}).shape == (1, 3, 8, 8)


@pytest.mark.parametrize("part", [np.s_[:], np.s_[0], np.s_[0, 0]])
def test_a_function_may_give_complex_values(part):
    x = np.float64(X[part])
    restored = quick(np.fft.fft2(x, norm="ortho"), lambda x: torch.fft.fft2(x, norm="ortho"), noise=1e-3, solver="auto")
    np.testing.assert_allclose(restored, x, atol=0.01, strict=True)
