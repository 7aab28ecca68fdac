"""Finding dust, in the picture and in infrared, and grain for its fills. The dust here is not the training's."""

import io
import json

import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage
from skimage import data, draw

from pipeline.data.images.codec import decode_pages
from pipeline.inverse.estimators.base import Damage
from pipeline.inverse.estimators.dust import add_grain_to_fills, find_dust

UNKNOWN = Damage(None, {}, None)


def planes(picture):
    return np.atleast_3d(picture).transpose(2, 0, 1) / 255


def stored(x, dtype=np.uint8, white=None):
    return torch.from_numpy((x.clip(0, 1) * (white or np.iinfo(dtype).max)).round().astype(dtype))


def dust(size, seed=0, specks=50):
    """The opacity of specks and three hairs."""
    random, opacity = np.random.default_rng(seed), np.zeros(size)
    for centre in random.uniform(8, np.array(size) - 8, (specks, 2)):
        opacity[draw.ellipse(*centre, *random.uniform(1, 2.5, 2), size, random.uniform(0, 3))] = 1
    for start in random.integers(40, np.array(size) - 40, (3, 2)):
        opacity[draw.bezier_curve(*(start + random.integers(-35, 35, (3, 2))).ravel(), 1, size)] = 1.5
    return ndimage.gaussian_filter(opacity, 0.5).clip(0, 1)


def grainy(x, sigma=0.012):
    return x + np.random.default_rng(1).normal(0, sigma, x.shape)


def marked(estimate):
    return ~estimate.damage.tensors["mask"].numpy()


def assert_finds(found, clean, dusty, most=0.8, zoom=1):
    """Most of the squared error lies under the mask, and little of the mask lies away from the dust."""
    error = np.square(dusty - clean).mean(axis=0)
    assert error[found].sum() > most * error.sum()
    assert ndimage.binary_dilation(error > 1e-4, iterations=2 * zoom)[found].mean() > 0.9


CAT = planes(data.chelsea())[:, :250, 150:]
SOFT_CAT = ndimage.gaussian_filter(CAT, (0, 0.8, 0.8))


@pytest.mark.parametrize("shade", [0.0, 1.0])
@pytest.mark.parametrize("clean", [SOFT_CAT, SOFT_CAT[1:2]], ids=["colour", "grey"])
def test_light_and_dark_dust_is_found(clean, shade):
    dusty = clean + dust(clean.shape[1:]) * (shade - clean)
    estimate = find_dust(stored(grainy(dusty)), UNKNOWN)
    assert_finds(marked(estimate), clean, dusty)
    finding = estimate.damage.findings["dust"]
    assert finding.left is None
    assert 35 < finding.measures["count"] < 75
    assert json.loads(json.dumps(finding.measures))["share"] == pytest.approx(marked(estimate).mean())


def test_dust_is_found_in_a_scan_of_five_times_the_resolution():
    clean = planes(data.chelsea())[1:2, 150:250]
    dusty = clean + dust(clean.shape[1:], specks=45) * (1 - clean)
    clean, dusty = (ndimage.zoom(each, (1, 5, 5), order=1) for each in (clean, dusty))
    assert_finds(marked(find_dust(stored(grainy(dusty)), UNKNOWN)), clean, dusty, zoom=5)


def test_the_depth_of_the_file_does_not_change_the_mask():
    dusty = stored(grainy(SOFT_CAT + dust(CAT.shape[1:]) * (1 - SOFT_CAT))).numpy() / 255
    mask = marked(find_dust(stored(dusty), UNKNOWN))
    twelve_bits = find_dust(stored(dusty, np.uint16, 4095), Damage(None, {}, None, white=4095))
    for other in (twelve_bits, find_dust(torch.from_numpy(dusty), UNKNOWN)):
        assert (marked(other) != mask).sum() < 0.02 * mask.sum()


@pytest.mark.parametrize("name", ["hubble_deep_field", "astronaut", "rocket", "text", "page"])
def test_stars_eyes_rigging_and_lettering_are_left(name):
    estimate = find_dust(stored(planes(getattr(data, name)())), UNKNOWN)
    assert estimate is None or "mask" not in estimate.damage.tensors


def test_marks_that_may_be_stars_are_filled_on_request():
    night = np.full((1, 250, 300), 0.1)
    places = np.random.default_rng(0).integers(8, 242, (80, 2))
    for centre in places:
        night[0][draw.disk(centre, 1.8)] = 0.9
    y = stored(grainy(ndimage.gaussian_filter(night, (0, 0.5, 0.5))))
    left, filled = find_dust(y, UNKNOWN), find_dust(y, Damage(None, {}, None, repairs_unsure=True))
    assert "stars" in left.damage.findings["dust"].left
    assert filled.damage.findings["dust"].measures["count"] == left.damage.findings["dust"].measures["count"]
    assert filled.damage.findings["dust"].risk
    assert marked(filled)[tuple(places.T)].mean() > 0.5


def test_a_stated_mask_wins():
    dusty = stored(SOFT_CAT + dust(CAT.shape[1:]) * (1 - SOFT_CAT))
    assert find_dust(dusty, Damage(None, {"mask": torch.ones(CAT.shape[1:], dtype=torch.bool)}, None)) is None


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (33, 47), (33, 1000)])
def test_a_blank_picture_of_any_size_has_no_dust(size):
    assert find_dust(torch.full((3, *size), 128, dtype=torch.uint8), UNKNOWN) is None


def film(opacity, leak, shift=(0, 0), clean=CAT):
    """A slide, and what is known of it: an infrared scan into which its cyan dye leaks, lit unevenly."""
    lamp = np.linspace(0.75, 0.85, opacity.shape[1])
    infrared = np.roll(clean[0].clip(0.03) ** leak * (1 - 0.8 * opacity), shift, (0, 1)) * lamp
    known = Damage(None, {}, None, infrared=stored(grainy(infrared, 0.005), np.uint16))
    return clean * (1 - opacity), known


@pytest.mark.parametrize("shift", [(0, 0), (3, -2)])
def test_infrared_finds_dust_despite_a_leak_and_a_shift(shift):
    dusty, known = film(dust(CAT.shape[1:]), 0.12, shift)
    estimate = find_dust(stored(dusty), known)
    assert estimate.damage.findings["dust"].measures["seen_in"] == "infrared"
    assert_finds(marked(estimate), CAT, dusty, most=0.98)


def test_infrared_keeps_what_only_looks_like_dust():
    spotted = CAT * (1 - dust(CAT.shape[1:]))
    assert find_dust(stored(spotted), film(np.zeros(CAT.shape[1:]), 0.12, clean=spotted)[1]) is None


@pytest.mark.parametrize("kind", ["silver", "blank", "another scan's"])
def test_useless_infrared_is_passed_over(kind):
    size = CAT.shape[1:]
    dusty, known = film(dust(size), 1.0, clean=SOFT_CAT)
    if kind == "blank":
        known = Damage(None, {}, None, infrared=torch.full(size, 255, dtype=torch.uint8))
    elif kind == "another scan's":
        known = film(dust(size, seed=5), 0.0)[1]
    estimate = find_dust(stored(grainy(dusty)), known)
    assert estimate.damage.findings["dust"].measures["seen_in"] == "picture"
    assert_finds(marked(estimate), SOFT_CAT, dusty)


def test_a_wide_blot_is_reported_and_left():
    opacity = dust(CAT.shape[1:])
    opacity[blot := draw.disk((120, 150), 13)] = 1
    dusty, known = film(opacity, 0.05)
    estimate = find_dust(stored(dusty), known)
    assert estimate.damage.findings["tears"].left
    assert not marked(estimate)[blot].any()
    assert estimate.damage.findings["dust"].left is None


def test_a_scratch_across_windows_is_masked_whole_and_counted_once():
    clean, opacity = np.full((3, 64, 2000), 0.5), np.zeros((64, 2000))
    opacity[30:32, 100:1900] = 0.7
    dusty, known = film(opacity, 0, clean=clean)
    estimate = find_dust(stored(dusty), known)
    assert marked(estimate)[opacity > 0].all()
    assert estimate.damage.findings["dust"].measures["count"] == 1


@pytest.mark.parametrize(("kind", "is_infrared"), [("unspecified", True), ("unassalpha", False)])
def test_a_fourth_channel_is_infrared_unless_it_is_alpha(kind, is_infrared):
    samples = np.random.default_rng(0).integers(0, 2**16, (8, 12, 4), np.uint16)
    tifffile.imwrite(file := io.BytesIO(), samples, photometric="rgb", extrasamples=[kind])
    plane = next(decode_pages(file.getvalue())).infrared_plane()
    np.testing.assert_equal(plane, samples[..., 3] if is_infrared else None)


def smoothly_filled(sigma, coarseness=0.0):
    """An edge under grain, whose holes have none. Also the picture without grain, and where it is observed."""
    clean, observed = np.full((3, 160, 160), 0.3), np.ones((160, 160), bool)
    clean[:, :, 90:] = 0.7
    observed[20:140, 70:82] = observed[:20, :20] = observed[100:150, 105:155] = False
    grain = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(160, 160)), coarseness)
    return clean + observed * grain * sigma / grain.std(), clean, observed


@pytest.mark.parametrize(("dtype", "coarseness"), [(np.uint8, 0.0), (np.uint16, 0.8)])
def test_fills_get_the_grain_of_their_surroundings_and_nothing_else_changes(dtype, coarseness):
    x, clean, observed = smoothly_filled(0.03, coarseness)
    before, after, again = (stored(x, dtype) for _ in range(3))
    for each in (after, again):
        add_grain_to_fills(each, torch.from_numpy(observed), seed=3)
    np.testing.assert_array_equal(after.numpy(), again.numpy())
    np.testing.assert_array_equal(after.numpy()[:, observed], before.numpy()[:, observed])
    grain = after.numpy() / np.iinfo(dtype).max - clean
    assert grain[:, ~observed].std() == pytest.approx(0.03, rel=0.25)
    assert np.abs(grain[0] - grain[2]).max() < 0.005

    def likeness_of_neighbours(part):
        return np.corrcoef(part[:-1].ravel(), part[1:].ravel())[0, 1]

    fill, beside = grain[0, 100:150, 105:155], grain[0, 30:150, :60]
    assert likeness_of_neighbours(fill) == pytest.approx(likeness_of_neighbours(beside), abs=0.2)


def test_fills_in_a_denoised_picture_get_neither_grain_nor_a_nearby_edge():
    x, clean, observed = smoothly_filled(0)
    add_grain_to_fills(restored := torch.from_numpy(x).float(), torch.from_numpy(observed))
    np.testing.assert_allclose(restored.numpy(), clean, atol=0.002)


def test_a_long_line_is_filled_with_a_warning_unless_infrared_has_shown_it():
    opacity = np.zeros((64, 2000))
    opacity[30:32, 100:400] = 0.7
    dusty, known = film(opacity, 0, clean=np.full((3, 64, 2000), 0.5))
    assert find_dust(stored(dusty), known).damage.findings["dust"].risk is None
    y = torch.from_numpy(np.full((3, 256, 256), 140.0) + np.random.default_rng(0).normal(0, 2, (256, 256))).byte()
    for place in range(12, 256, 24):
        y[:, place : place + 3, 8::24] = y[:, place : place + 3, 9::24] = 250
    y[:, 120:122, 40:100] = 250
    assert "could be a mast or a wire" in find_dust(y, Damage(None, {}, None)).damage.findings["dust"].risk
