"""The review page in a real browser, opened from disk."""

import codecs
import hashlib
import os

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from pipeline.data.images.metadata import Metadata
from pipeline.data.images.page import Page
from pipeline.data.storage.location import Location, printable
from pipeline.evaluation.review import sheet
from pipeline.evaluation.review.previews import amount_changed, previews
from tests.review_support import CHROMIUM, Reviewer, chromium, entry

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

ORIGINALS = "../my #1 scans%"
COMMAND = "scorepipe restore input='</script><b>' overrides=overrides.csv"
RED, BLUE = (200, 30, 30), (30, 30, 200)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def reviewer(browser):
    with browser.new_context(viewport={"width": 1100, "height": 700}) as context:
        reviewer = Reviewer(context)
        yield reviewer
        assert reviewer.faults == []


@pytest.fixture
def output(tmp_path):
    (tmp_path / "<i>out").mkdir()
    return tmp_path / "<i>out"


def write(output, entries):
    sheet.write_sheet(Location.parse(str(output), "output"), sorted(entries), ORIGINALS, COMMAND)


def flat(colour, height=60, width=80):
    return np.full((height, width, 3), colour, np.uint8)


def restored(output, name, before, after, observed=None, full_size=(), profiles=(None, None)):
    """Write an original, its copy and their previews, as a job would."""
    file_id, pages = printable(name), []
    copy = f"images/{file_id}.png"
    for path, levels, icc in zip((f"{ORIGINALS}/{name}", copy), (before, after), profiles, strict=True):
        (output / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(levels).save(output / path, "PNG", icc_profile=icc, compress_level=1)
        pages.append(Page(np.atleast_3d(levels).transpose(2, 0, 1), metadata=Metadata(icc=icc)))
    files, description = previews(file_id, *pages, observed, full_size)
    for path, content in files.items():
        (output / path).parent.mkdir(parents=True, exist_ok=True)
        (output / path).write_bytes(content)
    return entry(
        file_id,
        original=None if "before" in full_size else name,
        changed=amount_changed(pages[0].pixels, pages[1].pixels),
        size=after.shape[1::-1],
        sha256=hashlib.sha256((output / copy).read_bytes()).hexdigest(),
        previews=description,
    )


def middle(pixels, across=0.5):
    return pytest.approx(tuple(pixels[len(pixels) // 2, int(across * pixels.shape[1])]), abs=4)


def test_files_are_sorted_by_amount_changed_and_filters_and_search_combine(reviewer, output):
    files = {
        "1962/a": {"changed": 2.0, "noise": 9.0, "flags": ("poor_fit",)},
        "1962/box/Cafe\u0301": {"changed": 11.0, "repairs": ("noise", "mask")},
        "1962b/c": {"changed": 1e-5, "repairs": ("mask",), "left_out": ("maker notes",)},
        "d": {"changed": 0.0, "repairs": (), "overrides": {"repair": "none"}},
        "e": {"changed": None, "noise": None, "status": "failed", "error": "cut short", "copy": None, "repairs": ()},
    }
    a, cafe, c, d, e = files
    write(output, [entry(name, **fields) for name, fields in files.items()])
    reviewer.open(output)
    assert reviewer.shown() == [cafe, a, c, d, e]
    assert reviewer.page.locator(".amount").all_text_contents() == ["11.0", "2.0", "<0.01", "0", ""]
    for menu, label, expected in [
        ("sort", "Least changed", [d, c, a, cafe, e]),
        ("sort", "Most noise", [a, cafe, c, d, e]),
        ("folder", "1962/ (2)", [cafe, a]),
        ("flag", "Any flag (2)", [a, e]),
        ("flag", "failed (1)", [e]),
        ("flag", "Something left out (1)", [c]),
        ("repair", "mask (2)", [cafe, c]),
        ("repair", "No repair (1)", [d]),
        ("mark", "With a correction in force", [d]),
    ]:
        reviewer.page.select_option(f"select[name={menu}]", label=label)
        assert reviewer.shown() == expected
        reviewer.page.select_option(f"select[name={menu}]", index=0)
    for words, expected in [("CAFÉ 1962", [cafe]), ("short", [e]), ("nothing", []), ("1962", [cafe, a, c])]:
        reviewer.search(words)
        assert reviewer.shown() == expected
    reviewer.page.select_option("select[name=repair]", "noise")
    assert (reviewer.shown(), reviewer.text("#count")) == ([cafe, a], "2 of 5 files")
    reviewer.press("x", "f")
    assert reviewer.shown() == [cafe]
    reviewer.page.get_by_role("button", name="1 failed").click()
    reviewer.press("Enter")
    expect(reviewer.page.locator("#notice")).to_contain_text("cut short")


def test_last_of_200_000_files_is_reached_by_key_and_by_scrollbar_in_one_column(reviewer, output):
    write(output, (entry(f"{number:06}", copy=None, changed=200_000.0 - number) for number in range(200_000)))
    reviewer.page.set_viewport_size({"width": 400, "height": 800})
    reviewer.open(output)
    last, grid = reviewer.page.get_by_title("199999"), reviewer.page.get_by_role("listbox")
    reviewer.press("End", "ArrowUp")
    assert reviewer.text("#current") == "199998"
    expect(reviewer.page.get_by_role("option", name="199998", selected=True)).to_be_in_viewport(ratio=1)
    reviewer.press("Home")
    assert reviewer.shown()[0] == "000000"
    grid.evaluate("grid => grid.scrollTop = grid.scrollHeight")
    expect(last).to_be_in_viewport(ratio=1)
    assert len(reviewer.shown()) < 10


def test_larger_archive_comes_in_parts_which_share_their_marks(reviewer, output, tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "CHUNK_FILES", 2)
    monkeypatch.setattr(sheet, "PART_CHUNKS", 2)
    write(output, map(entry, "abcdef"))
    reviewer.open(output)
    assert (reviewer.shown(), reviewer.text("#count")) == (list("abcd"), "4 files in this part, and 6 in all")
    reviewer.press("l")
    reviewer.page.select_option("select[name=part]", label="2: from e")
    reviewer.page.get_by_title("f", exact=True).click()
    reviewer.press("l")
    assert reviewer.save(tmp_path / "saved.csv") == [["path", "repair"], ["a", "none"], ["f", "none"]]


def test_missing_index_is_named_and_an_empty_archive_takes_every_key(reviewer, output):
    write(output, map(entry, "ab"))
    next((output / "review" / "index").iterdir()).unlink()
    reviewer.open(output)
    assert "lacks 2 files" in reviewer.text("#fault")
    write(output, [])
    reviewer.open(output)
    reviewer.press("Enter", "ArrowDown", "End", *"rlju.fxs")
    assert (reviewer.text("#count"), reviewer.text("#saved-title")) == ("0 files", "Nothing to save")


@pytest.mark.parametrize("source", ["real files", "full-size previews", "no previews", "frames"])
def test_keys_show_before_after_and_their_amplified_difference(reviewer, output, source):
    before, after = flat((100, 100, 100)), flat((100, 100, 100), 120, 160)
    after[:, 80:] = 120
    file = restored(output, "a.png", before, after, full_size=("before", "after") if "full" in source else ())
    if source in ("full-size previews", "frames"):
        (output / ORIGINALS / "a.png").unlink(), (output / file.copy).unlink()
    write(output, [file._replace(previews=None, size=None) if source == "no previews" else file])
    reviewer.open(output)
    reviewer.press("Enter")
    for keys, left, right in [
        ("", 100, 120),
        ("]]]]]]]]", 100, 100),
        ("a", 100, 120),
        (" ", 100, 100),
        ("d", 0, 160),
        ("d", 0, 255),
    ]:
        reviewer.press(*keys)
        seen = reviewer.seen()
        assert (middle(seen, 0.35), middle(seen, 0.65)) == ((left,) * 3, (right,) * 3), keys
    reviewer.press("p")
    assert (middle(reviewer.seen(), 0.4), middle(reviewer.seen(), 0.9)) == ((100,) * 3, (120,) * 3)
    notice = reviewer.text("#notice")
    assert ("has moved" in notice and "reduced frame" in notice) if source == "frames" else notice == ""


def test_full_size_shows_single_pixels_and_pans_by_key_and_by_drag(reviewer, output):
    after = flat(0, 1500, 3000)
    after[:, ::2], after[:200, :200] = 255, RED
    write(output, [restored(output, "a.png", flat(BLUE, 1500, 3000), after)])
    reviewer.open(output)
    reviewer.press("Enter", "a", "z")
    assert np.abs(np.diff(reviewer.seen()[250, 10:-10, 0])).min() == 255
    reviewer.press(*["Shift+ArrowLeft", "Shift+ArrowUp"] * 6)
    assert (reviewer.seen()[100] == RED).all(axis=1).sum() == pytest.approx(200, abs=1)
    mouse = reviewer.page.mouse
    mouse.move(500, 400), mouse.down(), mouse.move(450, 400), mouse.up()
    assert (reviewer.seen()[100] == RED).all(axis=1).sum() == pytest.approx(150, abs=1)
    reviewer.press("+")
    assert set(np.abs(np.diff(reviewer.seen()[250, 10:-10, 0]))) == {0, 255}
    assert reviewer.text("#zoom") == "200%"


def test_speck_of_a_mask_shows_in_the_whole_frame_and_is_exact_at_full_size(reviewer, output):
    white, observed = np.full((2000, 3000), 255, np.uint8), np.ones((2000, 3000), bool)
    observed[1000, 1500] = False
    write(output, [restored(output, "a.png", white, white, observed), restored(output, "b.png", white[:9], white[:9])])
    reviewer.open(output)

    def tinted():
        seen = reviewer.seen()
        return (seen[..., 0] - seen[..., 1] > 40)[60:-160, 300:-300].sum()

    reviewer.press("Enter", "m")
    assert 1 <= tinted() < 20
    reviewer.press("z")
    assert tinted() == 1
    reviewer.press("ArrowRight")
    assert (tinted(), reviewer.text("#notice")) == (0, "This file has no mask.")


@pytest.mark.parametrize("copy_in_srgb", [False, True])
def test_colours_agree_between_real_files_frames_and_full_size_previews(reviewer, output, copy_in_srgb):
    adobe, levels = imagecodecs.cms_profile("adobergb"), flat((90, 160, 70))
    srgb = imagecodecs.cms_transform(
        levels, adobe, imagecodecs.cms_profile("srgb"), colorspace="rgb", outcolorspace="rgb"
    )
    after, profiles = (srgb, (adobe, None)) if copy_in_srgb else (levels, (adobe, adobe))
    real = restored(output, "a.png", levels, after, profiles=profiles)
    full = restored(output, "b.png", levels, after, full_size=["before"], profiles=profiles)
    frames = restored(output, "c.png", levels, after, profiles=profiles)._replace(original=None, copy=None)
    write(output, [real, full, frames])
    reviewer.open(output)
    expected = pytest.approx(tuple(srgb[0, 0].tolist()), abs=5)
    assert tuple(levels[0, 0].tolist()) != expected
    reviewer.press("Enter")
    for _ in range(3):
        seen = reviewer.seen()
        assert (tuple(seen[250, 450]), tuple(seen[250, 650])) == (expected, expected)
        reviewer.press("ArrowRight")
    reviewer.press("Escape")
    assert tuple(reviewer.screenshot(reviewer.page.locator(".picture").first)[70, 90]) == expected


def test_any_name_stays_text_opens_its_files_and_is_saved_as_text(reviewer, output, tmp_path):
    plain = ["a \"b\", 'c';", "#1?x=%41&.png", "</script><img src=x onerror=alert(1)>", "two\nlines", "__proto__"]
    plain += ["дом/写真 🙂\u2028", "back\\slash", "*[a].png", "c:d", os.fsdecode(b"caf\xe9")]
    formulas = ["=1+1", "+a", "-a", "@a", "'a", "\ta", " a"]
    files = sorted(restored(output, name, flat(RED), flat(BLUE)) for name in plain + formulas)
    write(output, files)
    reviewer.open(output)
    assert reviewer.text("h1") == "Review of <i>out"
    reviewer.press("Enter")
    for file in files:
        expect(reviewer.page.locator("#stage")).to_have_attribute("aria-busy", "false")
        assert (reviewer.text("#name"), reviewer.text("#notice")) == (file.id, "")
        reviewer.press("l", "ArrowRight")
    rows = reviewer.save(tmp_path / "saved.csv")
    assert sorted(path for path, _ in rows[1:]) == sorted([*map(printable, plain), *(f"./{each}" for each in formulas)])
    assert (tmp_path / "saved.csv").read_bytes().startswith(codecs.BOM_UTF8)
    assert reviewer.text("#command") == COMMAND
    with reviewer.page.expect_popup() as opened:
        reviewer.page.get_by_role("link", name="Original").click()
    expect(opened.value.locator("img")).to_have_js_property("naturalWidth", 80)


def test_marks_survive_a_reload_and_are_saved_with_a_column_for_each_setting(reviewer, output, tmp_path):
    write(output, [*map(entry, "abde"), entry("c", overrides={"strength": "2", "kernel": "my kernel.npy"})])
    reviewer.open(output)
    reviewer.redo("0,5", "[noise, mask]", "operator=blur  operator.sigma=1.5 kernel='a b.npy' x=[1, 2]")
    reviewer.press("ArrowRight", "l", "ArrowRight", "r")
    assert reviewer.page.get_by_label("Other settings").last.input_value() == "kernel='my kernel.npy'"
    reviewer.press("Escape", "j", "ArrowRight", ".", "ArrowRight", "l", "u")
    reviewer.open(output)
    reviewer.press("ArrowRight", "r")
    assert reviewer.page.locator("input[name=repair]").input_value() == ""
    reviewer.press("Escape")
    assert reviewer.save(tmp_path / "saved.csv") == [
        ["path", "strength", "repair", "operator", "operator.sigma", "kernel", "x"],
        ["a", "0.5", "[noise, mask]", "blur", "1.5", "a b.npy", "[1, 2]"],
        ["b", "", "none", "", "", "", ""],
        ["c", "", "", "", "", "", ""],
        ["d", "", "", "", "", "", ""],
    ]
    write(tmp_path / "another", map(entry, "ab"))
    reviewer.open(tmp_path / "another")
    assert reviewer.text("#pending") == ""


def test_bad_settings_are_explained_and_mark_nothing(reviewer, output):
    write(output, [entry("a")])
    reviewer.open(output)
    for settings, cause in [
        ({"strength": "more"}, "a number"),
        ({"other": "operator blur"}, "not key=value"),
        ({"other": "kernel=a b.npy"}, "in quotes"),
        ({"strength": "1", "other": "strength=2"}, "twice"),
        ({"other": "path=b"}, "not a setting"),
        ({"other": "kernel==A1"}, "formula"),
    ]:
        reviewer.redo(**settings)
        assert cause in reviewer.text("#redo-fault")
        reviewer.press("Escape")
    assert reviewer.text("#pending") == ""


def test_all_shown_files_can_be_marked_and_a_full_storage_loses_none_in_silence(reviewer, output, tmp_path):
    write(output, [entry("a"), *(entry(f"box/{number:0200}", copy=None) for number in range(25_000))])
    reviewer.open(output)
    reviewer.search("box/")
    reviewer.press("r", "2", "Tab", "Tab", "Tab", "Space", "Enter")
    assert "Save overrides.csv before you close" in reviewer.text("#fault")
    rows = reviewer.save(tmp_path / "saved.csv")
    assert (len(rows), rows[-1]) == (25_001, [f"box/{24_999:0200}", "2"])


def test_mark_waits_until_a_run_has_applied_it_and_the_new_pictures_then_show(reviewer, output, tmp_path):
    write(output, [restored(output, "a", flat(RED), flat(BLUE)), *map(entry, "bcd")])
    reviewer.open(output)
    reviewer.press("Enter", "a")
    assert middle(reviewer.seen()) == BLUE
    reviewer.press("l", "ArrowRight", "l", "ArrowRight", "l", "ArrowRight", "l")
    redone = restored(output, "a", flat(RED), flat(RED))._replace(overrides={"repair": "none"})
    write(output, [redone, entry("b", sha256="new, since its original is"), entry("c")])
    reviewer.open(output)
    assert reviewer.save(tmp_path / "saved.csv") == [["path", "repair"], ["b", "none"], ["c", "none"]]
    assert "no longer in this output: 1 marked file" in reviewer.text("#saved-text")
    reviewer.page.select_option("select[name=mark]", label="Mark applied")
    assert reviewer.shown() == ["a"]
    reviewer.press("Enter", "a")
    assert middle(reviewer.seen()) == RED


def test_two_tabs_keep_each_others_marks(reviewer, output, tmp_path):
    write(output, map(entry, "ab"))
    other = Reviewer(reviewer.page.context)
    reviewer.open(output), other.open(output)
    other.press("l")
    expect(reviewer.page.locator("#pending")).to_have_text("(1)")
    reviewer.press("ArrowRight", "l")
    assert [path for path, _ in reviewer.save(tmp_path / "saved.csv")] == ["path", "a", "b"]


def test_focus_returns_from_each_dialog_and_typing_marks_nothing(reviewer, output):
    write(output, [entry(f"file {number:02}") for number in range(40)])
    reviewer.open(output)
    grid, stage = reviewer.page.get_by_role("listbox"), reviewer.page.locator("#stage")
    reviewer.press("/", *"file", "Enter", "ArrowDown", "Enter")
    assert (reviewer.text("#name"), reviewer.text("#pending")) == ("file 05", "")
    for key, dialog in [("?", "Keys"), ("r", "Redo with other settings"), ("s", "Nothing to save")]:
        reviewer.press(key)
        expect(reviewer.page.get_by_role("dialog", name=dialog)).to_be_visible()
        reviewer.press("l", "Escape")
        expect(stage).to_be_focused()
    reviewer.page.get_by_role("button", name="Next file").click()
    reviewer.press("Space")
    assert reviewer.text("#name") == "file 06"
    reviewer.press("End", "Escape")
    expect(grid).to_be_focused()
    expect(reviewer.page.locator(f"#{grid.get_attribute('aria-activedescendant')}")).to_contain_text("file 39")
    assert reviewer.text("#pending") == ""
