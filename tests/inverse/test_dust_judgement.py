"""Which marks are filled, given the network's log-odds. Those are drawn here, so that each rule is seen alone."""

import numpy as np
from scipy import ndimage
from skimage import draw

from pipeline.inverse.estimators.dust.judgement import judged
from pipeline.inverse.estimators.dust.marks import marks_in, windows

SIZE = (320, 480)


def specks(count, seed):
    drawn = np.zeros(SIZE, bool)
    drawn[tuple(np.random.default_rng(seed).integers(4, np.array(SIZE) - 4, (count, 2)).T)] = True
    return ndimage.binary_dilation(drawn)


def line(*ends):
    drawn = np.zeros(SIZE, bool)
    drawn[draw.line(*ends)] = True
    return ndimage.binary_dilation(drawn, np.ones((2, 2)))


def verdict(ground, *layers, factors=(1,)):
    """Each layer is its pixels, their shade and their log-odds. Gives the judgement, and the pixels to be filled."""
    grey, odds, scales, filled = np.full(SIZE, ground), np.full(SIZE, -9.0), {}, np.zeros(SIZE, bool)
    for pixels, shade, strength in layers:
        grey[pixels], odds[pixels] = shade, strength
    for factor in factors:
        shades, scores = (each.reshape(-1, factor, SIZE[1] // factor, factor) for each in (grey, odds))
        shades, scores = shades.mean(axis=(1, 3)), scores.max(axis=(1, 3))
        scales[factor] = list(marks_in(next(windows(SIZE, factor)), factor, scores > 0, scores, 0, shades))
    result = judged(scales, SIZE)
    for mark in [] if result.doubt else result.marks:
        filled[mark.at_full_size(SIZE)] = True
    return result, filled


def test_a_slide_loses_its_dark_dust_and_keeps_its_highlights():
    dust, highlights = specks(30, 0), specks(8, 1)
    _, filled = verdict(0.4, (dust, 0.1, 4), (highlights, 0.9, 2.5))
    assert filled[dust].all()
    assert not filled[highlights].any()


def test_stars_stay_when_dark_dust_is_filled():
    dust, stars = specks(12, 0), specks(25, 1)
    _, filled = verdict(0.2, (dust, 0.0, 5), (stars, 0.9, 5))
    assert filled[dust].all()
    assert not filled[stars].any()


def test_a_mast_in_a_dusty_slide_stays_at_every_scale_and_a_curled_hair_goes():
    mast, hair = line(100, 200, 156, 200), np.zeros(SIZE, bool)
    hair[draw.bezier_curve(250, 50, 200, 80, 250, 110, 1)] = True
    _, filled = verdict(0.7, (specks(30, 0), 0.1, 4), (mast, 0.1, 9), (hair, 0.1, 6), factors=(1, 2, 4))
    assert filled[hair].all()
    assert not filled[mast].any()


def test_a_light_line_is_a_scratch_along_the_film_and_a_rope_across_it():
    scratch, rope = line(20, 30, 21, 70), line(200, 30, 225, 60)
    _, filled = verdict(0.4, (specks(60, 0), 0.9, 4), (scratch, 0.9, 1.8), (rope, 0.9, 1.8))
    assert filled[scratch].all()
    assert not filled[rope].any()


def test_straight_dark_scratches_are_left_and_reported():
    result, filled = verdict(0.6, *((line(10, column, 310, column), 0.1, 9) for column in range(20, 480, 40)))
    assert not filled.any()
    assert len(result.passed_over) == 12
