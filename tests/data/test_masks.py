"""A mask is white on black, white on an empty layer, or the picture with its damage erased."""

from functools import partial

import numpy as np
import pytest

from pipeline.data.datasets.masks import with_masks
from pipeline.data.images.page import check_size
from pipeline.errors import BadRow
from tests.data.copying import saved
from tests.support import photograph

DAY = photograph(96, 128)
SCRATCH = np.zeros((96, 128), bool)
SCRATCH[:, 60:63] = True
STARS = np.random.default_rng(0).random((96, 128, 1)) < 0.01
PICTURES = {
    "day": DAY,
    "night": np.where(STARS, np.uint8(255), DAY // 6),
    "black sky": np.uint8(255) * STARS.repeat(3, 2),
    "paper": np.uint8(255) * ~STARS.repeat(3, 2),
}


def damage(picture, colours, opaque=None):
    mask = colours if opaque is None else np.dstack([np.broadcast_to(colours, DAY.shape), 255 * opaque]).astype("u1")
    ((_, undamaged),) = with_masks(saved(picture, "PNG"), saved(mask, "PNG"))
    return ~undamaged


@pytest.mark.parametrize("name", PICTURES)
@pytest.mark.parametrize("beneath", [0, 255])
def test_only_the_erased_part_of_a_picture_is_damage(name, beneath):
    picture = PICTURES[name]
    np.testing.assert_array_equal(damage(picture, np.where(SCRATCH[..., None], beneath, picture), ~SCRATCH), SCRATCH)


@pytest.mark.parametrize("colours", [0, 255, PICTURES["night"]], ids=["black", "white", "another frame"])
def test_holes_in_any_opaque_sheet_are_damage(colours):
    np.testing.assert_array_equal(damage(DAY, colours, ~SCRATCH), SCRATCH)


def test_most_of_a_picture_may_be_erased():
    hole = np.broadcast_to(np.arange(128) < 80, SCRATCH.shape)
    np.testing.assert_array_equal(damage(DAY, DAY, ~hole), hole)


@pytest.mark.parametrize("name", PICTURES)
def test_white_marks_are_damage_on_an_empty_layer_and_beside_a_transparent_margin(name):
    picture = np.where(SCRATCH[..., None], np.uint8(255), PICTURES[name])
    scattered = np.random.default_rng(1).random(SCRATCH.shape) < 0.9
    for marks in (SCRATCH, scattered):
        np.testing.assert_array_equal(damage(picture, 255, marks), marks)
    if name != "black sky":
        inside = np.broadcast_to(np.arange(128) > 9, SCRATCH.shape)
        np.testing.assert_array_equal(damage(picture, 255 * SCRATCH[..., None], inside), SCRATCH)


def test_marks_on_a_dark_picture_are_refused_since_its_stars_are_white_too():
    with pytest.raises(BadRow, match="Draw the marks on black"):
        damage(PICTURES["night"], np.where(SCRATCH[..., None], np.uint8(255), PICTURES["night"]))


def test_dark_marks_on_an_empty_layer_are_refused():
    with pytest.raises(BadRow, match="only white marks damage"):
        damage(DAY, 0, SCRATCH)


def test_a_night_frame_with_its_damage_erased_serves_another_frame():
    grain = np.random.default_rng(2).integers(7, size=DAY.shape)
    np.testing.assert_array_equal(damage(DAY, np.where(STARS, 255, grain), ~SCRATCH), SCRATCH)


def test_white_marks_on_dark_grey_are_damage_beside_a_transparent_margin():
    inside = np.broadcast_to(np.arange(128) > 9, SCRATCH.shape)
    np.testing.assert_array_equal(damage(DAY, np.where(SCRATCH[..., None], 255, 30), inside), SCRATCH)


@pytest.mark.parametrize(("rows", "cause"), [(96, "^the image is 128×96, past"), (48, "^its mask cannot be used")])
def test_a_mask_is_blamed_for_its_size_only_if_its_picture_is_within_the_limit(rows, cause):
    picture, mask = saved(DAY[:rows], "PNG"), saved(np.uint8(255) * SCRATCH, "PNG")
    with pytest.raises(BadRow, match=cause):
        list(with_masks(picture, mask, partial(check_size, limit=10_000)))
