"""The pictures and the index that the review page loads."""

import io
import tracemalloc

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from pipeline.data.images.metadata import Metadata
from pipeline.data.images.page import Page
from pipeline.data.storage.location import Location
from pipeline.evaluation.review import previews as module
from pipeline.evaluation.review import sheet
from pipeline.evaluation.review.previews import amount_changed, preview_paths, previews
from tests.review_support import entry
from tests.support import photograph, psnr, snapshot, with_noise

DEPTHS = {
    "8 bits": lambda levels: levels,
    "16 bits": lambda levels: levels.astype(np.uint16) * 257,
    "floats": lambda levels: levels / np.float32(255),
}
PHOTOGRAPH = photograph(400, 500).transpose(2, 0, 1)


def opened(files, ending):
    return Image.open(io.BytesIO(next(content for path, content in files.items() if path.endswith(ending))))


@pytest.mark.parametrize("depth", DEPTHS.values(), ids=DEPTHS)
def test_amount_changed_is_the_root_mean_square_in_levels_and_0_only_for_no_change(depth):
    noisy, speck = with_noise(PHOTOGRAPH, 9), PHOTOGRAPH.copy()
    speck[1, -1, -1] ^= 1
    expected = np.sqrt(np.mean((np.float64(noisy) - PHOTOGRAPH) ** 2))
    assert amount_changed(depth(noisy), depth(PHOTOGRAPH)) == pytest.approx(expected, rel=1e-4)
    assert amount_changed(depth(speck), depth(PHOTOGRAPH)) == pytest.approx(speck.size**-0.5, rel=1e-3)
    assert amount_changed(depth(PHOTOGRAPH), np.ascontiguousarray(depth(PHOTOGRAPH))) == 0


def test_enlarging_and_a_third_channel_are_no_change_but_hide_none():
    large = PHOTOGRAPH.repeat(3, axis=1).repeat(3, axis=2)
    assert amount_changed(PHOTOGRAPH, large) < 1e-3
    assert amount_changed(PHOTOGRAPH // 2, large // 2 + 7) == pytest.approx(7, rel=1e-3)
    assert amount_changed(PHOTOGRAPH[:1], large[[0, 0, 0]]) < 1e-3
    no_whole_factor = np.zeros((1, 700, 500), np.uint8), np.full((1, 1051, 749), 5, np.uint8)
    assert amount_changed(*no_whole_factor) == pytest.approx(5, rel=1e-3)


@pytest.mark.parametrize("depth", DEPTHS.values(), ids=DEPTHS)
def test_frames_of_an_enlarged_picture_are_in_register_and_full_sizes_are_whole(depth):
    large = PHOTOGRAPH.repeat(5, axis=1).repeat(5, axis=2)
    files, description = previews("a", Page(depth(PHOTOGRAPH)), Page(depth(large)), None, ["before", "after"])
    width, height = description["frame"]
    before, after = (each[:height] for each in np.split(np.asarray(opened(files, ".frames.jpg")), 2))
    truth = np.asarray(Image.fromarray(PHOTOGRAPH.transpose(1, 2, 0)).resize((width, height)))
    assert min(psnr(before, truth), psnr(after, truth)) > 28
    assert psnr(opened(files, ".before.jpg"), PHOTOGRAPH.transpose(1, 2, 0)) > 35
    assert opened(files, ".after.jpg").size == (2500, 2000)


def test_one_masked_pixel_shows_in_the_reduced_frame_and_the_paths_are_all_listed(monkeypatch):
    monkeypatch.setattr(module, "STORED_DETAIL_PIXELS", 4_000_000)
    page, observed = Page(np.zeros((1, 1001, 4003), np.uint8)), np.ones((1001, 4003), bool)
    observed[1000, 4002] = False
    files, description = previews("é/\udce9", page, page, observed, ["before", "after"])
    assert np.array_equal(np.asarray(opened(files, ".mask.png")), ~observed)
    width, height = description["frame"]
    assert np.split(np.asarray(opened(files, ".frames.jpg")), 3)[2][height - 1, width - 1] > 200
    assert sorted(files) == sorted(preview_paths("é/\udce9"))
    monkeypatch.undo()
    assert len(previews("a", page, page, None, [])[0]) == 2


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 70_000), (1, 3000, 2)])
def test_any_shape_has_previews(shape):
    page = Page(np.full(shape, 90, np.uint8), metadata=Metadata(icc=b"no profile" * 1000))
    files, _ = previews("a", page, page, np.ones(shape[1:], bool), ["after"])
    assert np.asarray(opened(files, ".after.jpg")) == pytest.approx(90, abs=1)


def test_picture_too_large_for_a_browser_is_reduced_and_keeps_its_profile(monkeypatch):
    monkeypatch.setattr(module, "MAX_FULL_PIXELS", 100_000)
    page = Page(PHOTOGRAPH, metadata=Metadata(icc=imagecodecs.cms_profile("adobergb")))
    full = opened(previews("a", page, page, None, ["after"])[0], ".after.jpg")
    assert (full.size, full.info["icc_profile"]) == ((250, 200), page.metadata.icc)


def test_png_with_a_gamma_is_not_compared_with_a_jpeg_that_has_none():
    page = Page(PHOTOGRAPH, metadata=Metadata(chunks=((b"gAMA", (100_000).to_bytes(4)),)))
    assert sorted(previews("a", page, page, None, ["after"])[1]["full"]) == ["after", "before"]


@pytest.mark.parametrize("bits", [10, 12])
def test_samples_that_were_stored_unshifted_are_shown_at_their_own_brightness(bits):
    page = Page(PHOTOGRAPH.astype(np.uint16) << (bits - 8))
    files, description = previews("a", page, page, None, [])
    assert description["gain"] == 2 ** (16 - bits)
    assert min(psnr(opened(files, each), PHOTOGRAPH.transpose(1, 2, 0)) for each in (".before.jpg", ".after.jpg")) > 35


def test_no_array_of_the_pictures_size_is_made():
    before, after = np.zeros((1, 2000, 2000), np.uint16), np.zeros((1, 4000, 4000), np.uint16)
    observed = np.ones((2000, 2000), bool)
    tracemalloc.start()
    previews("a", Page(before), Page(after), observed, ["after"])
    amount_changed(before, after), amount_changed(after, after)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < after.nbytes / 2


def test_index_is_streamed_and_a_rerun_leaves_no_stale_or_damaged_script(tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "CHUNK_FILES", 10)
    output, index = Location.parse(str(tmp_path), "output"), tmp_path / "review" / "index"

    def entries(count):
        for number in range(count):
            assert number < 20 or len(list(index.iterdir())) >= number // 10 - 1
            yield entry(f"{number:03}.png")

    sheet.write_sheet(output, entries(25), None, "")
    first = snapshot(tmp_path)
    sheet.write_sheet(output, entries(58), None, "")
    assert len(list(index.iterdir())) == 6
    for script in index.iterdir():
        script.write_text("addFi")
    sheet.write_sheet(output, entries(25), None, "")
    assert snapshot(tmp_path) == first
