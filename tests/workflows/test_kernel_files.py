"""Kernels as people draw and save them, and blur that `restore` finds by itself."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from pipeline.workflows.common.operator_files import read_given
from tests.inverse.test_blur_estimator import SHARP, SOFT
from tests.support import psnr, with_noise
from tests.workflows.archives import archive, details, levels, restore

LINE = np.zeros((15, 15))
LINE[range(3, 11), range(2, 10)], LINE[10, 10:13] = 1, 0.6
TRACES = {
    "line": LINE,
    "blob": np.exp(-(np.hypot(*np.ogrid[-7:8, -7:8]) ** 2) / 6),
    "tight diagonal": np.eye(7),
    "tight disc": (np.hypot(*np.ogrid[-2:3, -2:3]) <= 2.5) * 1.0,
}
DRAWINGS = {
    "white on black": lambda ink: [ink],
    "black on white": lambda ink: [1 - ink],
    "red on white": lambda ink: [1 + 0 * ink, 1 - ink, 1 - ink],
    "black on nothing": lambda ink: [0 * ink, ink],
    "white on nothing": lambda ink: [1 + 0 * ink, ink],
    "blue on nothing": lambda ink: [0 * ink, 0 * ink, 1 + 0 * ink, ink],
    "white on opaque black": lambda ink: [ink, 1 + 0 * ink],
    "shaded white on nothing": lambda ink: [ink, ink > 0.002],
    "shaded black on nothing": lambda ink: [1 - ink, ink > 0.002],
}


def read_back(planes, file):
    Image.fromarray(np.rint(255 * np.dstack(planes).squeeze()).astype("u1")).save(file)
    return read_given("kernel", str(file))


@pytest.mark.parametrize("trace", TRACES)
@pytest.mark.parametrize("drawing", DRAWINGS)
def test_a_trace_is_read_as_it_is_meant(drawing, trace, tmp_path):
    ink = TRACES[trace]
    assert np.abs(read_back(DRAWINGS[drawing](ink), tmp_path / "k.png") - ink / ink.sum()).sum() < 0.02


@pytest.mark.parametrize(("ground", "ink"), [(0.9, 0.1), (0.12, 1)], ids=["pencil on paper", "white on dark grey"])
def test_a_ground_that_is_neither_black_nor_white_is_no_part_of_the_trace(ground, ink, tmp_path):
    drawn = ground + (ink - ground) * LINE + 0.006 * np.random.default_rng(0).standard_normal(LINE.shape)
    assert np.abs(read_back([drawn.clip(0, 1)], tmp_path / "k.png") - LINE / LINE.sum()).sum() < 0.03


def test_an_image_that_is_all_white_is_a_box(tmp_path):
    np.testing.assert_allclose(read_back([np.ones((3, 5))], tmp_path / "k.png"), 1 / 15, rtol=1e-6)


@pytest.mark.usefixtures("inline")
@pytest.mark.parametrize("total", [1, 9])
def test_an_array_that_does_not_sum_to_one_is_used_with_a_warning(total, tmp_path):
    np.save(tmp_path / "k.npy", np.full((3, 3), total / 9))
    summary = restore(archive(tmp_path / "scans", "a.png"), tmp_path / "out", kernel=tmp_path / "k.npy")
    assert ("A kernel sums to 9, not to 1" in str(summary)) == (total == 9)
    ratio = levels(tmp_path / "scans/a.png").mean() / levels(tmp_path / "out/images/a.png.png").mean()
    assert ratio == pytest.approx(total, rel=0.1)


@pytest.mark.usefixtures("inline")
def test_each_picture_of_a_folder_gets_its_own_blur_and_a_sharp_one_is_left(tmp_path):
    pictures = {"sharp.png": SHARP, "soft.png": SOFT, "softer.png": ndimage.gaussian_filter(SHARP, 2.3)}
    (tmp_path / "scans").mkdir()
    for name, picture in pictures.items():
        Image.fromarray(with_noise(picture, 1)).save(tmp_path / "scans" / name)
    restore(tmp_path / "scans", tmp_path / "out", repair=["blur"])
    copies, records = (
        {name: levels(tmp_path / f"out/images/{name}.png") for name in pictures},
        details(tmp_path / "out"),
    )
    assert np.array_equal(copies["sharp.png"], levels(tmp_path / "scans/sharp.png"))
    for name, sigma in (("soft.png", 1.5), ("softer.png", 2.3)):
        assert records[name]["found"]["blur"]["sigma"] == pytest.approx(sigma, rel=0.125)
        assert records[name]["flags"] == []
        assert psnr(copies[name], SHARP) > psnr(pictures[name], SHARP) + 2
