"""Draws and calibrated bounds from `pipeline.reconstruct`."""

import numpy as np
import pytest
import torch

import pipeline
from pipeline.networks.prior import Prior
from tests.simulated_cuda import CUDA, simulated_cuda
from tests.support import code_blocks, small_prior

MASK = np.broadcast_to(np.arange(16) < 11, (16, 16))


def examples(count, seed):
    generator = np.random.default_rng(seed)
    x = 0.5 + 0.03 * generator.standard_normal((count, 3, 16, 16)).cumsum(axis=3)
    return x + 0.01 * generator.standard_normal(x.shape), x


def run(y, **more):
    given = {"noise": 0.01, "prior": small_prior(), "tensors": {"mask": MASK}, "solver": {"steps": 1}, "samples": 2}
    return pipeline.reconstruct(y, **given | more)


@pytest.fixture(scope="module")
def bounded():
    y, x = examples(24, 0)
    return y, x, run(y, interval=0.9, calibration=examples(24, 1))


def test_bounds_cover_other_rows(bounded):
    _, x, result = bounded
    assert result.lower.dtype == x.dtype
    assert 0.88 < ((result.lower <= x) & (x <= result.upper)).mean() < 0.92
    assert result.calibration.record()[0]["rows"] == 24


def test_a_results_calibration_serves_later_calls_with_the_same_arguments_only(bounded):
    y, _, result = bounded
    again = run(torch.tensor(y[0]), interval=0.9, calibration=result.calibration)
    np.testing.assert_allclose(again.upper, result.upper[0], atol=2e-3)
    for name, value in {"samples": 3, "interval": 0.8, "prior": small_prior(1), "solver": "dps"}.items():
        with pytest.raises(pipeline.Refused, match=f"another value of {name}"):
            run(y[0], **{"interval": 0.9, "calibration": result.calibration, name: value})
    with pytest.raises(pipeline.BadRow, match=r"noise\.sigma=0\.1, but the calibration is for"):
        run(y[0], noise=0.1, interval=0.9, calibration=result.calibration)


def test_with_a_priors_own_range_all_is_in_the_datas_units():
    def in_units(values):
        return 3000 * values - 1000

    y, known, plain = examples(1, 0)[0], examples(4, 1), small_prior()
    ranged, keys = Prior(plain.card.model_copy(update={"range": (-1000, 2000)}), plain.network), {"interval": 0.9}
    keys |= {"keep_draws": True, "precision": "fp32"}
    expected = run(y, calibration=known, **keys)
    result = run(in_units(y), calibration=tuple(map(in_units, known)), prior=ranged, noise=30, **keys)
    for name in ("draws", "lower", "upper"):
        np.testing.assert_allclose(getattr(result, name), in_units(getattr(expected, name)), atol=3)
    np.testing.assert_allclose(result.spread, 3000 * expected.spread, atol=3)


def test_draws_and_bounds_are_on_the_device_of_y():
    y, known = torch.tensor(examples(1, 0)[0]), tuple(map(torch.tensor, examples(4, 1)))
    keys = {"interval": 0.9, "keep_draws": True, "precision": "fp32", "solver": {"kind": "dps", "steps": 2}}
    expected = run(y, calibration=known, **keys)
    with simulated_cuda():
        result = run(y.to(CUDA), calibration=known, **keys)
        assert {result.draws.device, result.lower.device} == {result.x.device} == {CUDA}
        torch.testing.assert_close(
            (result.draws.cpu(), result.upper.cpu()), (expected.draws, expected.upper), atol=0.01, rtol=0
        )


def test_the_manuals_example_runs_as_printed():
    ((_, text),), names = code_blocks("uncertainty.md", "Bounds in Python"), {}
    exec(text, names)
    assert (names["later"].lower < names["later"].x).all()


def test_rows_whose_noise_is_estimated_share_a_calibration():
    result = run(examples(1, 0)[0], noise=None, interval=0.9, calibration=examples(4, 1))
    assert result.calibration.record()[0]["shared"]["noise.kind"] == "estimated"


@pytest.mark.parametrize("part", [np.s_[:], np.s_[0], np.s_[0, 0]])
def test_draws_have_an_axis_of_their_own_and_give_the_mean_and_spread(part):
    y = examples(2, 0)[0][part]
    result, axis = run(y, samples=3, keep_draws=True), int(y.ndim == 4)
    np.testing.assert_allclose(result.draws.mean(axis), result.x, atol=1e-6, strict=True)
    np.testing.assert_allclose(result.draws.std(axis, ddof=1), result.spread, atol=1e-6)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"calibration": examples(3, 1)}, "at least 4 usable rows"),
        ({"calibration": examples(4, 1)[0]}, r"must be \(y, truth\)"),
        ({"calibration": (examples(4, 1)[0], None)}, "calibration: truth is None"),
        ({"calibration": (examples(4, 1)[0], examples(5, 1)[1])}, r"calibration: truth has the shape \[5, 3"),
        ({"calibration": (examples(4, 1)[0], 255 * examples(4, 1)[1])}, "the prior's values are on"),
        ({"calibration": examples(4, 1), "tensors": [{"mask": MASK}]}, "calibration needs its own"),
        ({"calibration": examples(4, 1), "samples": 1}, "several draws"),
        ({}, "interval needs calibration"),
    ],
)
def test_what_cannot_give_bounds_gets_a_sentence(more, cause):
    with pytest.raises((pipeline.Refused, pipeline.BadRow), match=cause):
        run(examples(1, 0)[0], interval=0.9, **more)
