"""Finding faded dyes and undoing them, on photographs that the network was not trained on."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from skimage import data
from skimage.color import deltaE_ciede2000, rgb2lab

import pipeline
from pipeline.inverse.estimators.base import Damage, Finding
from pipeline.inverse.estimators.fading import find_fading, undo_fading
from pipeline.inverse.estimators.fading.curves import DYES, whole_curve
from tests.workflows.archives import details, levels, restore

MOTORCYCLE, ASTRONAUT = data.stereo_motorcycle()[0][::2, ::2], data.astronaut()[::2, ::2]
RED, PURPLE = ((0.5, 0.85, 0.75), (1, 0.95, 0.9)), ((0.65, 0.9, 0.5), (0.9, 0.82, 1))


def stored(x):
    return (255 * x).round().clip(0, 255).astype(np.uint8)


def faded(picture, fade=RED):
    return stored(fade[1] * (picture / 255) ** fade[0])


def planes(picture):
    return torch.from_numpy(picture.copy()).permute(2, 0, 1)


def found(picture, white=None, **tensors):
    estimate = find_fading(planes(picture), Damage(None, tensors, None, white=white))
    return estimate and estimate.damage.findings["fading"]


def undone(picture, finding, white=None):
    result = planes(picture)
    if finding:
        undo_fading(result, finding, white)
    return result.permute(1, 2, 0).numpy()


def difference(first, second):
    return deltaE_ciede2000(rgb2lab(first[::3, ::3]), rgb2lab(second[::3, ::3])).mean()


def mounted(picture, colour, margin=50, angle=0):
    framed = ImageOps.expand(Image.fromarray(picture), margin, colour)
    return np.array(framed.rotate(angle, Image.Resampling.BILINEAR, fillcolor=colour))


@pytest.mark.parametrize("fade", [RED, PURPLE])
@pytest.mark.parametrize("truth", [MOTORCYCLE, ASTRONAUT])
def test_undoing_halves_the_colour_difference(truth, fade):
    scan = faded(truth, fade)
    assert difference(undone(scan, found(scan)), truth) < difference(scan, truth) / 2


def test_words_name_the_dye_that_lost_most():
    finding = found(faded(MOTORCYCLE))
    assert finding.words.startswith("faded dyes: cyan has lost about")
    assert finding.measures["losses"]["cyan"] == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize(
    "light",
    [lambda x: x, lambda x: x * (1, 0.7, 0.4), lambda x: 0.6 * x**1.7, lambda x: 0.4 + 0.5 * x],
    ids=["day", "candle", "low key", "fog"],
)
def test_a_scenes_own_light_is_not_corrected(light):
    for picture in (MOTORCYCLE, ASTRONAUT):
        scan = stored(light(picture / 255))
        assert np.array_equal(undone(scan, found(scan)), scan)


@pytest.mark.parametrize(
    "tones",
    [("#282828", "#e6e6e6"), ("#4a2c18", "#f0e0be", "#a07850"), ("#0a2254", "#e8f0f4", "#467cb2")],
    ids=["grey", "sepia", "cyanotype"],
)
def test_monochrome_print_is_left_even_stained_or_mounted(tones):
    toned = np.array(ImageOps.colorize(Image.fromarray(data.camera()[::2, ::2]), *tones))
    down, across = np.ogrid[:256, :256]
    stained = stored(
        toned / 255 * (1 - np.exp(-((down - 80) ** 2 + (across - 170) ** 2) / 3e3)[..., None] * (0, 0.1, 0.3))
    )
    for scan in (toned, stained, mounted(toned, (60, 110, 80)), mounted(stained, (150, 60, 60), angle=4)):
        assert np.array_equal(undone(scan, found(scan)), scan)


@pytest.mark.parametrize(
    "surround",
    [
        lambda scan: mounted(scan, (4, 4, 4)),
        lambda scan: mounted(scan, (250, 250, 250), angle=6),
        lambda scan: mounted(mounted(scan, (240, 235, 220), 14), (30, 60, 110)),
        lambda scan: np.pad(scan, ((0, 700), (0, 600), (0, 0)), constant_values=245),
    ],
    ids=["slide mount", "askew", "border and album page", "corner of the bed"],
)
def test_what_surrounds_a_print_does_not_sway_its_curves(surround):
    scan = faded(MOTORCYCLE)
    assert difference(undone(scan, found(surround(scan))), undone(scan, found(scan))) < 2


def test_masked_and_clipped_pixels_are_no_evidence():
    scan, observed = faded(MOTORCYCLE), torch.ones(MOTORCYCLE.shape[:2], dtype=torch.bool)
    marked = scan.copy()
    marked[60:100, 60:120], observed[60:100, 60:120] = (0, 30, 60), False
    marked[150:190, 200:260] = 0
    assert difference(undone(scan, found(marked, mask=observed)), undone(scan, found(scan))) < 2


@pytest.mark.parametrize("speck", [(12, 10, 10), (250, 250, 248)], ids=["slide", "print"])
def test_dust_is_not_taken_for_the_pictures_blacks_or_whites(speck):
    dusty = faded(MOTORCYCLE)
    for row, column in np.random.default_rng(0).integers(10, 240, (12, 2)):
        dusty[row : row + 2, column : column + 2] = speck
    scan = faded(MOTORCYCLE)
    assert difference(undone(scan, found(dusty)), MOTORCYCLE) < difference(scan, MOTORCYCLE) / 2


def test_brown_subject_that_fills_the_frame_is_left():
    cat = data.chelsea()
    assert np.array_equal(undone(cat, found(cat)), cat)


@pytest.mark.parametrize(
    ("dtype", "top", "white"), [("u2", 65535, None), ("u2", 4095, 4095), ("f4", 1, None), ("f8", 1, None)]
)
def test_every_depth_gets_the_same_colours(dtype, top, white):
    scan = faded(MOTORCYCLE)
    deep = (scan / 255 * top + 0.5 * (top > 1)).astype(dtype)
    result = undone(deep, found(deep, white), white)
    assert result.dtype == deep.dtype
    assert np.abs(result / top * 255 - undone(scan, found(scan))).max() < 1.5


def test_sixteen_bits_are_not_banded():
    ramp = np.repeat(np.arange(65536, dtype=np.uint16)[None, :, None], 3, axis=2)
    steps = np.diff(undone(ramp, found(faded(MOTORCYCLE))).astype(int), axis=1)
    assert 0 <= steps.min() <= steps.max() <= 8


def test_curve_rises_over_the_whole_scale_whatever_is_estimated():
    random = np.random.default_rng(0)
    for _ in range(300):
        low = max(0, random.uniform(-0.2, 0.8))
        scanned = np.linspace(low, min(1, low + random.uniform(0.07, 1.2)), 9)
        x, y = np.array(whole_curve(scanned, np.sort(random.uniform(-0.2, 1.2, 9)))).T
        assert (x[0], x[-1]) == (0, 1)
        assert np.diff(x).min() > 0 <= np.diff(y).min()
        assert 0 <= y[0] < y[-1] <= 1


def test_dye_that_is_gone_is_not_invented():
    scan = faded(MOTORCYCLE, ((0.01, 0.85, 0.75), (0.95, 1, 1)))
    assert "too little of the cyan dye" in found(scan).left


@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 900, 3), (64, 64, 1), (64, 64, 4), (64, 64, 3)])
@pytest.mark.parametrize("value", [0, 0.6, 7, np.nan])
def test_nothing_is_done_to_what_is_no_colour_photograph(shape, value):
    blank = np.full(shape, value, np.float32)
    np.testing.assert_array_equal(undone(blank, found(blank)), blank)


def test_huge_scan_is_only_sampled():
    y = torch.tensor([200, 120, 130], dtype=torch.uint8)[:, None, None].expand(3, 200_000, 200_000)
    estimate = find_fading(y, Damage(None, {}, None))
    assert estimate is None or estimate.damage.findings["fading"].left


@pytest.mark.usefixtures("inline")
def test_copy_is_the_original_through_the_recorded_curves(tmp_path):
    (tmp_path / "scans").mkdir()
    for name, picture in {"faded.png": (scan := faded(MOTORCYCLE)), "sound.png": MOTORCYCLE}.items():
        Image.fromarray(picture).save(tmp_path / "scans" / name)
    restore(tmp_path / "scans", tmp_path / "out", repair=["fading"])
    recorded = details(tmp_path / "out")["faded.png"]["found"]["fading"]
    copy, sound = (levels(next((tmp_path / "out/images").glob(f"{name}*"))) for name in ("faded", "sound"))
    assert tuple(sorted(recorded["curves"])) == DYES
    assert np.array_equal(copy, undone(scan, Finding("", recorded)))
    assert difference(copy, MOTORCYCLE) < difference(scan, MOTORCYCLE) / 2
    assert np.array_equal(sound, MOTORCYCLE)
    assert b"fading_curves" in (tmp_path / "out/images/faded.png.png").read_bytes()


@pytest.mark.usefixtures("inline")
def test_a_cast_that_was_left_for_doubt_is_corrected_on_request(tmp_path, monkeypatch):
    for name in ("_THRESHOLDS", "_THRESHOLDS_IF_FLAT"):
        monkeypatch.setattr(f"pipeline.inverse.estimators.fading.finding.{name}", (0.5, 1.1))
    scans, output, scan = tmp_path / "scans", tmp_path / "out", faded(MOTORCYCLE)
    scans.mkdir()
    for name in ("a.png", "b.png"):
        Image.fromarray(scan).save(scans / name)
    assert "unsure=repair" in str(restore(scans, output, repair="fading"))
    (tmp_path / "fix.csv").write_text("Path;Unsure\na.png;Repair\n")
    assert restore(scans, output, repair="fading", overrides=tmp_path / "fix.csv").skipped == 1
    flags = {name: each["flags"] for name, each in details(output).items()}
    assert flags == {"a.png": ["detail_may_be_lost"], "b.png": ["damage_seen_and_left"]}
    copy = levels(output / "images/a.png.png")
    assert difference(copy, MOTORCYCLE) < difference(scan, MOTORCYCLE) / 2
    assert np.array_equal(levels(output / "images/b.png.png"), scan)
    array = pipeline.reconstruct(planes(scan) / 255, repair="fading", unsure="repair").x
    assert difference(array.permute(1, 2, 0).numpy(), copy) < 0.5


def test_real_sepia_prints_are_left(real_data):
    for file in (real_data / "degraded/scratched").iterdir():
        finding = found(np.array(Image.open(file).convert("RGB")))
        assert finding is None or finding.left, file.name
