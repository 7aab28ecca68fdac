import numpy as np
import pytest
from PIL import Image

from pipeline.data.images.transforms import fit, grid, to_bytes, with_channels

COLOUR = np.random.default_rng(0).integers(0, 256, (3, 33, 47)).astype(np.float32) / 255


def test_grey_is_the_luma_that_pillow_computes():
    grey = with_channels(COLOUR, 1)
    expected = np.asarray(Image.fromarray(to_bytes(COLOUR).transpose(1, 2, 0)).convert("L")) / 255
    assert (grey.shape, grey.dtype) == ((1, 33, 47), np.float32)
    np.testing.assert_allclose(grey[0], expected, atol=0.51 / 255)


def test_grey_survives_a_trip_through_colour():
    colour = with_channels(COLOUR[:1], 3)
    np.testing.assert_array_equal(colour, COLOUR[[0, 0, 0]])
    np.testing.assert_allclose(with_channels(colour, 1), COLOUR[:1], atol=1e-6)


def test_other_channel_counts_do_not_convert():
    with pytest.raises(ValueError, match="2 channels cannot be given 3"):
        with_channels(COLOUR[:2], 3)


def test_fit_only_crops_where_the_short_side_is_right():
    np.testing.assert_array_equal(fit(COLOUR, 33), COLOUR[:, :, 7:40])
    np.testing.assert_array_equal(fit(COLOUR.swapaxes(1, 2), 33), COLOUR[:, :, 7:40].swapaxes(1, 2))
    np.testing.assert_array_equal(fit(COLOUR[:, :8, :8], 8), COLOUR[:, :8, :8])


def test_fit_keeps_the_centre_and_the_proportions():
    ramp = np.broadcast_to((np.arange(120, dtype=np.float32) + 0.5) / 120, (1, 40, 120))
    np.testing.assert_allclose(fit(ramp, 10)[0, 5], (40 + 4 * (np.arange(10) + 0.5)) / 120, atol=1e-5)


def test_fit_averages_detail_that_is_too_fine_to_keep():
    stripes = np.broadcast_to(np.arange(90, dtype=np.float32) % 2, (1, 90, 90))
    np.testing.assert_allclose(fit(stripes, 10), 0.5, atol=0.04)


@pytest.mark.parametrize(("height", "width", "size"), [(1, 1, 4), (33, 47, 64), (33, 2, 1)])
def test_fit_gives_a_square_in_range(height, width, size):
    fitted = fit(COLOUR[:, :height, :width].round(), size)
    assert (fitted.shape, fitted.dtype) == ((3, size, size), np.float32)
    assert 0 <= fitted.min() <= fitted.max() <= 1


def test_bytes_are_the_nearest_levels_whatever_comes_in(recwarn):
    values = np.float32([-np.inf, -1, np.nan, 100.4 / 255, 100.6 / 255, 2, np.inf])
    assert to_bytes(values).tolist() == [0, 0, 0, 100, 101, 255, 255]
    assert not recwarn


def test_grid_goes_row_by_row_with_white_gaps():
    images = np.float32([0.1, 0.2, 0.3]).reshape(3, 1, 1, 1)
    expected = [[0.1, 1, 1, 0.2], [1, 1, 1, 1], [1, 1, 1, 1], [0.3, 1, 1, 1]]
    np.testing.assert_allclose(grid(images), [expected])
    np.testing.assert_allclose(grid(images, columns=8), [[[0.1, 1, 1, 0.2, 1, 1, 0.3]]])
    np.testing.assert_array_equal(grid(COLOUR[None]), COLOUR)
