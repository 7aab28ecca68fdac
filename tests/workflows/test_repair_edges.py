"""Where `repair` meets other keys, other forms of file, and the ways in which editors save a mask."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from pipeline.evaluation.account import account, of_pages
from tests.workflows.archives import details, levels, listed, restore
from tests.workflows.test_repair import (
    GRAINY,
    OTHER,
    SPECK,
    changed,
    marked,
    mask_of,
    scans,  # noqa: F401
    white_is_dust,  # noqa: F401
)
from tests.workflows.test_repair_together import table

pytestmark = pytest.mark.usefixtures("inline")

PLAIN = {"operator": {"kind": "identity"}, "noise": {"kind": "gaussian", "sigma": 0}}


@pytest.fixture
def dusted(scans, tmp_path):  # noqa: F811
    restore(scans, tmp_path / "out", repair="dust")
    return scans, tmp_path / "out"


@pytest.fixture
def dusty(tmp_path):
    Image.fromarray(marked(GRAINY, SPECK)).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def test_another_files_mask_that_is_copied_over_one_counts_as_an_edit(dusted):
    originals, output = dusted
    shutil.copy(output / "masks/c.png.png", output / "masks/a.png.png")
    restore(originals, output, repair="dust")
    assert not changed(output, originals, "a.png").any()


def test_a_mark_that_is_erased_is_no_longer_filled_and_one_in_red_is(dusted):
    originals, output = dusted
    layer = np.dstack([mask_of(SPECK)] * 3 + [255 - mask_of((slice(18, 25), slice(28, 35)))])
    Image.fromarray(layer).save(output / "masks/a.png.png")
    layer[OTHER] = 255, 0, 0, 255
    Image.fromarray(layer).save(output / "masks/box/b.tif.png")
    assert restore(originals, output, repair="dust").failed == 0
    assert not changed(output, originals, "a.png").any()
    np.testing.assert_array_equal(changed(output, originals, "box/b.tif"), mask_of(OTHER) > 0)


@pytest.mark.parametrize(("pages", "message"), [(1, "has no page 2"), (3, "Flatten its layers")])
def test_an_edited_mask_that_lost_or_gained_pages_is_not_guessed_at(tmp_path, pages, message):
    tifffile.imwrite(scan := tmp_path / "a.tif", np.stack([GRAINY, marked(GRAINY, SPECK)]), photometric="rgb")
    restore(scan, tmp_path / "out", repair="dust")
    tifffile.imwrite(tmp_path / "out/masks/a.tif.tif", np.stack([mask_of(OTHER)] * pages), photometric="minisblack")
    ((_, error),) = restore(scan, tmp_path / "out", repair="dust").failures
    assert message in error


def test_grain_that_is_to_stay_does_so_in_a_dusty_picture_that_is_enlarged(dusty, tmp_path):
    restore(dusty, tmp_path / "out", repair="dust", enlarge=2)
    shrunk = Image.open(tmp_path / "out/images/a.png.png").resize((56, 48), Image.Resampling.BICUBIC)
    assert np.std((np.asarray(shrunk) - GRAINY.astype(float))[mask_of(SPECK) == 0]) < 4
    assert listed(tmp_path / "out/files.csv")[0]["account"] == "Found and removed a speck. Enlarged it."


def test_dust_is_found_in_12_bits_under_a_stated_noise(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.rint(marked(GRAINY, SPECK) / 255 * 4095).astype(np.uint16))
    restore(tmp_path / "a.tif", tmp_path / "out", repair="dust", noise={"sigma": 0.002}, format="same")
    np.testing.assert_array_equal(levels(tmp_path / "out/masks/a.tif.png"), mask_of(SPECK))
    assert details(tmp_path / "out")["a.tif"]["noise"]["sigma"] == pytest.approx(0.002)


def test_no_flag_tells_of_what_was_not_done(dusty, tmp_path):
    assert restore(dusty, tmp_path / "dps", repair="dust", solver={"kind": "dps", "steps": 2}).flagged == 0
    Image.fromarray(np.random.default_rng(0).normal(128, 20, (64, 64)).astype(np.uint8)).save(dusty)
    restore(dusty, tmp_path / "kept", strength=0)
    (row,) = listed(tmp_path / "kept/files.csv")
    assert (row["flags"], row["account"][:20]) == ("", "Found and kept noise")


def test_what_was_done_to_a_later_page_is_told(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([np.full_like(GRAINY, 200), GRAINY]), photometric="rgb")
    assert "Removed grain from the image" in str(restore(tmp_path / "a.tif", tmp_path / "out"))
    (row,) = listed(tmp_path / "out/files.csv")
    assert row["account"].startswith("On page 2, found and removed")
    assert float(row["noise"]) == pytest.approx(10, rel=0.3)


def test_a_flag_from_a_later_page_has_its_reason():
    first = PLAIN | {"found": {"blur": {"words": "soft focus"}}}
    second = PLAIN | {"found": {"blur": {"words": "camera shake", "left": "no kernel fits it"}}}
    assert account(first | of_pages([first, second])) == (
        "On page 2, found and left camera shake, because no kernel fits it. Repaired blur on another page."
    )


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({}, "Removed the stated noise."),
        ({"estimated_noise": 0.003}, "Removed a trace of grain."),
        (
            {"estimated_noise": 0.04, "grain_kept": 0.3},
            "Removed noise of about 10 levels in 255. Kept 30% of the grain.",
        ),
        ({"estimated_noise": 0.003, "found": {"blur": {"words": "soft focus"}}}, "Found and undid soft focus."),
    ],
)
def test_noise_without_a_finding_is_told_as_it_was(more, words):
    assert account(PLAIN | {"noise": {"kind": "gaussian", "sigma": 0.003}} | more) == words


def test_rows_in_which_nothing_is_found_end_in_plain_sentences_too(tmp_path):
    rows = table(tmp_path / "rows.parquet", GRAINY.transpose(2, 0, 1) / 255)
    text = str(restore(rows, tmp_path / "out", repair="dust"))
    assert "It was left as it was." in text
    assert "residual" not in text


def test_a_copy_says_what_was_found_in_its_original(dusty, tmp_path):
    restore(dusty, tmp_path / "out", repair="dust", format="tiff")
    with tifffile.TiffFile(next((tmp_path / "out/images").iterdir())) as tiff:
        history = tiff.pages[0].tags["ImageHistory"].value
    assert json.loads(history[history.index("{") :])["account"] == "Found and removed a speck."
