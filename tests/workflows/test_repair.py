"""`repair` on an archive: the kinds together, the masks that a person edits, and the account of what was done."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image

import pipeline
from pipeline.data.results.saved_masks import is_edited
from pipeline.inverse.estimators import ESTIMATORS, Estimate
from pipeline.inverse.estimators.base import Finding
from pipeline.inverse.windows import to_floats
from tests.support import with_noise
from tests.workflows.archives import CLEAN, details, levels, listed, redone, restore, written

pytestmark = pytest.mark.usefixtures("inline")

SPECK, OTHER = (slice(20, 23), slice(30, 33)), (slice(5, 9), slice(8, 12))
GRAINY = with_noise(CLEAN, 10).clip(1, 250)


@pytest.fixture(autouse=True)
def white_is_dust(monkeypatch):
    """These tests are about what becomes of a finding, so what is dust must be beyond doubt."""

    def find(y, damage):
        marks = (to_floats(y, damage.white) == 1).all(dim=0)
        if "mask" in damage.tensors or not marks.any():
            return None
        finding = Finding("a speck", {"share": float(marks.float().mean())})
        return Estimate(replace(damage, tensors={**damage.tensors, "mask": ~marks}).noting("dust", finding), 1.0)

    others = dict(ESTIMATORS)
    monkeypatch.setattr("pipeline.inverse.estimators.ESTIMATORS", {"dust": None} | others | {"dust": find})


def marked(picture, *places):
    picture = picture.copy()
    for place in places:
        picture[place] = 255
    return picture


def mask_of(*places):
    return marked(np.zeros(CLEAN.shape[:2], np.uint8), *places)


@pytest.fixture
def scans(tmp_path):
    (tmp_path / "scans/box").mkdir(parents=True)
    for name, picture in {"a.png": marked(GRAINY, SPECK), "box/b.tif": marked(GRAINY, SPECK), "c.png": GRAINY}.items():
        Image.fromarray(picture).save(tmp_path / "scans" / name)
    return tmp_path / "scans"


def changed(output, scans, name):
    return (levels(output / f"images/{name}.png") != levels(scans / name)).any(axis=2)


@pytest.mark.parametrize("recheck", [True, False])
def test_an_edited_mask_takes_the_found_ones_place_and_only_its_file_is_redone(scans, tmp_path, recheck):
    output, mask = tmp_path / "out", tmp_path / "out/masks/box/b.tif.png"
    summary = restore(scans, output, repair="dust", recheck=recheck)
    assert "Removed dust or scratches from 2 of 3 images (typically 0.33% of the picture)" in str(summary)
    assert "1 was left as it was" in str(summary)
    np.testing.assert_array_equal(levels(mask), mask_of(SPECK))
    np.testing.assert_array_equal(changed(output, scans, "box/b.tif"), mask_of(SPECK) > 0)
    assert not levels(output / "masks/c.png.png").any()
    assert restore(scans, output, repair="dust", recheck=recheck).skipped == 3

    for places in ([OTHER], []):
        before = written(output)
        Image.fromarray(mask_of(*places)).save(mask)
        content = mask.read_bytes()
        restore(scans, output, repair="dust", recheck=recheck)
        assert (redone(output, before), mask.read_bytes()) == ({"box/b.tif.png"}, content)
        np.testing.assert_array_equal(changed(output, scans, "box/b.tif"), mask_of(*places) > 0)
    assert details(output)["box/b.tif"]["mask"] == {"path": "masks/box/b.tif.png", "edited": True}

    mask.unlink()
    assert restore(scans, output, repair="dust", recheck=recheck).skipped == 2
    np.testing.assert_array_equal(levels(mask), mask_of(SPECK))


def test_an_edited_mask_outlives_a_new_scan_a_correction_and_the_loss_of_all_results(scans, tmp_path, capsys):
    output, sheet = tmp_path / "out", tmp_path / "fix.csv"
    restore(scans, output, repair="dust")
    Image.fromarray(mask_of(OTHER)).save(mask := output / "masks/a.png.png")
    Image.fromarray(mask_of(OTHER)).save(output / "masks/c.png")
    content = mask.read_bytes()
    for name in ("a.png", "box/b.tif"):
        Image.fromarray(marked(GRAINY, SPECK, OTHER)).save(scans / name)
    shutil.rmtree(output / "results")
    restore(scans, output, repair="dust")
    assert "masks/c.png is the mask of no image" in capsys.readouterr().err
    np.testing.assert_array_equal(levels(output / "masks/box/b.tif.png"), mask_of(SPECK, OTHER))
    np.testing.assert_array_equal(changed(output, scans, "a.png"), mask_of(OTHER) > 0)
    sheet.write_text("path,repair\n*,none\n")
    restore(scans, output, repair="dust", overrides=sheet)
    assert not changed(output, scans, "a.png").any()
    assert (mask.read_bytes(), (output / "masks/box/b.tif.png").exists()) == (content, False)


def test_a_stated_mask_wins_even_if_it_marks_nothing(scans, tmp_path):
    (tmp_path / "masks/box").mkdir(parents=True)
    Image.fromarray(mask_of()).save(tmp_path / "masks/a.png")
    restore(scans, tmp_path / "out", repair="dust", masks=tmp_path / "masks")
    assert [changed(tmp_path / "out", scans, name).sum() for name in ("a.png", "box/b.tif")] == [0, 9]
    assert not (tmp_path / "out/masks/a.png.png").exists()


def test_a_file_of_several_pages_has_a_mask_of_as_many(tmp_path):
    (tmp_path / "scans").mkdir()
    tifffile.imwrite(tmp_path / "scans/a.tif", np.stack([GRAINY, marked(GRAINY, SPECK)]), photometric="rgb")
    restore(tmp_path / "scans", tmp_path / "out", repair="dust")
    mask = tmp_path / "out/masks/a.tif.tif"
    np.testing.assert_array_equal(tifffile.imread(mask, key=[0, 1]), [mask_of(), mask_of(SPECK)])
    assert not is_edited(mask.read_bytes(), "a.tif.tif")
    assert details(tmp_path / "out")["a.tif"]["found"]["dust"]["words"] == "a speck"


def test_keep_grain_leaves_that_share_and_the_run_ends_in_plain_sentences(scans, tmp_path):
    text = str(restore(scans / "c.png", tmp_path / "none"))
    assert "Removed grain from the image (about" in text
    assert "repair=all also finds" in text
    assert "residual" not in text
    restore(scans / "c.png", tmp_path / "some", keep_grain=0.3)
    none, some = (levels(tmp_path / each / "images/c.png.png").astype(float) for each in ("none", "some"))
    assert np.sum((some - none) * (GRAINY - none)) / np.sum((GRAINY - none) ** 2) == pytest.approx(0.3, abs=0.02)


def test_damage_that_is_left_or_risky_is_flagged_and_explained(scans, tmp_path, monkeypatch):
    def unsure(y, damage):
        return Estimate(damage.noting("blur", Finding("camera shake", left="no kernel fits it")), 0.1)

    monkeypatch.setitem(pipeline.inverse.estimators.ESTIMATORS, "blur", unsure)
    summary = restore(scans / "c.png", tmp_path / "out", repair="blur")
    assert "Damage was seen and left in c.png: camera shake, because no kernel fits it." in str(summary)
    (row,) = listed(tmp_path / "out/files.csv")
    assert (row["flags"], row["repairs"], row["changed"]) == ("damage_seen_and_left", "", "0.0")
    assert row["account"] == "Found and left camera shake, because no kernel fits it."


def test_enlarge_is_the_same_job_as_downsample(scans, tmp_path):
    restore(scans / "c.png", tmp_path / "out", enlarge=2)
    assert levels(tmp_path / "out/images/c.png.png").shape == (96, 112, 3)
    assert restore(scans / "c.png", tmp_path / "out", operator={"kind": "downsample", "factor": 2}).skipped == 1
    with pytest.raises(ValueError, match="ask for the same"):
        pipeline.RestoreConfig(input=scans, output=tmp_path, enlarge=2, operator="downsample")


def test_a_stated_blur_is_undone_under_grain_that_is_to_stay_without_amplifying_it(tmp_path):
    (tmp_path / "scans").mkdir()
    Image.fromarray(with_noise(np.full((64, 64, 3), 128, np.uint8), 8)).save(tmp_path / "scans/a.png")
    restore(tmp_path / "scans", tmp_path / "out", repair="none", operator={"kind": "blur", "sigma": 1.5})
    assert levels(tmp_path / "out/images/a.png.png").std() == pytest.approx(8, rel=0.1)
