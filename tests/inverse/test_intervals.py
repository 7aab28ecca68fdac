"""Conformal bounds, on errors whose distribution is known."""

import json

import numpy as np
import pytest

from pipeline import BadRow, Refused
from pipeline.inverse.calibration import Calibration, ScoredRow, damage_keys
from pipeline.inverse.intervals import Scaling, Scores, bounds, covered, relative_width
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Blur, Identity


def row(generator, side=24, scale=1.0):
    """The mean, spread and truth of four draws that are half as wide again as the posterior, whose width varies."""
    sigma = scale * np.where(np.arange(side) < side * generator.uniform(0.2, 0.5), 0.1, 0.02) * np.ones((1, side, 1))
    draws = 1.5 * sigma * generator.standard_normal((4, *sigma.shape))
    return draws.mean(axis=0), draws.std(axis=0, ddof=1), sigma * generator.standard_normal(sigma.shape)


def scored(noise, operator=None, scale=1.0):
    return ScoredRow(keys(noise, operator), 1.0, Scores.of(*row(np.random.default_rng(0), 8, scale)))


def keys(noise, operator=None):
    return damage_keys(operator or Identity(), Gaussian(sigma=noise))


@pytest.mark.parametrize(("level", "scale"), [(0.9, 1), (0.9, 1e-6), (0.9, 1e6), (0.99, 1)])
def test_bounds_cover_their_level_on_other_rows_and_are_narrower_than_a_constant_width(level, scale):
    generator = np.random.default_rng(0)
    scaling = Scaling.of([Scores.of(*row(generator, scale=scale)) for _ in range(30)], level)
    others = [row(generator, scale=scale) for _ in range(60)]
    lower, upper = np.array([bounds(x, spread, scaling.factor) for x, spread, _ in others]).swapaxes(0, 1)
    x, _, truth = np.array(others).swapaxes(0, 1)
    coverage = covered(truth, lower, upper).mean()
    assert coverage == pytest.approx(level, abs=(1 - level) / 4)
    constant = 2 * np.quantile(np.abs(x - truth), coverage)
    assert (upper - lower).mean() < 0.9 * constant
    assert (scaling.width, scaling.constant_width) == pytest.approx(((upper - lower).mean(), constant), rel=0.1)


def test_the_factor_is_the_quantile_of_all_pixels_with_each_row_counting_the_same_whatever_its_size():
    generator = np.random.default_rng(1)
    rows = [row(generator, side, scale) for side, scale in [(5, 1), (33, 9), (64, 1), (12, 3)]]
    factor = Scaling.of([Scores.of(*each) for each in rows], 0.9).factor
    shares = [(np.abs(x - truth) / relative_width(spread) <= factor).mean() for x, spread, truth in rows]
    assert 0.9 <= np.mean(shares) < 0.9 + 0.011


def test_the_guarantee_is_met_and_is_nearly_all_that_holds_where_whole_rows_are_missed_together():
    generator, ones, held = np.random.default_rng(2), np.ones((1, 2, 2)), []
    for _ in range(400):
        *known, new = (Scores.of(0 * ones, ones, error * ones) for error in generator.random(11))
        scaling = Scaling.of(known, 0.9)
        held.append(new.ratios[0] <= scaling.factor)
    assert np.mean(held) == pytest.approx(scaling.guaranteed, abs=0.04)


def test_draws_that_agree_exactly_in_a_part_of_a_row_leave_bounds_of_some_width_there():
    x, spread, truth = row(np.random.default_rng(3))
    spread[:, :16] = 0
    lower, upper = bounds(x, spread, Scaling.of([Scores.of(x, spread, truth)] * 4, 0.9).factor)
    assert (lower < upper).all()
    flat = ScoredRow(keys(0.1), 1, Scores.of(x, 0 * spread, truth))
    with pytest.raises(Refused, match="all alike, but miss the truth"):
        Calibration.of([flat] * 4, 0.9)


def test_each_operator_and_noise_gets_its_own_factor_and_no_other_gets_any():
    rows = [scored(0.05)] * 4 + [scored(0.2, scale=32)] * 4 + [scored(0.05, Blur(sigma=1))] * 3
    calibration = Calibration.from_record(json.loads(json.dumps(Calibration.of(rows, 0.9).record())))
    assert calibration.factor(keys(0.2), 1) == pytest.approx(4 * calibration.factor(keys(0.05), 1))
    for other in (keys(0.1), keys(0.05, Blur(sigma=1))):
        with pytest.raises(BadRow, match=r"but the calibration is for .*noise\.sigma=0\.05"):
            calibration.factor(other, 1)
    with pytest.raises(BadRow, match=r"0\.5 measured values for each unknown one"):
        calibration.factor(keys(0.05), 0.5)


def test_rows_with_a_noise_level_each_share_a_factor_that_holds_near_those_levels():
    calibration = Calibration.of([scored(noise) for noise in (0.04, 0.045, 0.05, 0.06)], 0.9)
    assert calibration.factor(keys(0.047), 1) == calibration.factor(keys(0.065), 1)
    with pytest.raises(BadRow, match=r"noise\.sigma=0\.04…0\.06"):
        calibration.factor(keys(0.2), 1)
