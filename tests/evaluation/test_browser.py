"""The report in a real browser."""

import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from pipeline.evaluation.report.render import Item, Report, Section, render
from pipeline.evaluation.report.side_by_side import Comparison, Pane, render_comparisons

NAME = "<img src=x onerror=alert(1)> #1?.jpg"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET, chromium_sandbox=os.geteuid() != 0)


@pytest.mark.parametrize("window", [1280, 400])
def test_dragging_moves_the_border_between_before_and_after_at_full_zoom(browser, tmp_path, window):
    before, after = np.zeros((2, 3, 100, 500), np.float32)
    before[0], after[2, :, ::2] = 1, 1
    (tmp_path / "images").mkdir()
    Image.new("L", (7, 7)).save(tmp_path / "images" / f"{NAME}.png")
    item = Item(NAME, {"Before": before, "After": after}, {}, f"images/{NAME}.png")
    (tmp_path / "report.html").write_text(
        render(Report("restore", {}, sections=[Section("Results", "", [item], True)]))
    )
    page, faults = browser.new_page(viewport={"width": window, "height": 800}), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.goto((tmp_path / "report.html").as_uri())
    box = page.locator(".slider").bounding_box()

    def middle_row():
        return np.asarray(Image.open(io.BytesIO(page.screenshot(clip=box | {"width": 320}))).convert("RGB"))[50]

    assert (box["width"], box["height"]) == (500, 100)
    assert (middle_row()[:, 0] > 200).sum() == pytest.approx(250, abs=4)
    page.mouse.move(box["x"] + 250, box["y"] + 50), page.mouse.down()
    page.mouse.move(box["x"] + 100, box["y"] + 50), page.mouse.up()
    row = middle_row()
    assert (row[:, 0] > 200).sum() == pytest.approx(100, abs=8)
    assert np.abs(np.diff(row[120:, 2].astype(int))).min() == 255, "single pixels are blurred"
    page.keyboard.press("End")
    assert (middle_row()[5:, 0] > 200).all()
    page.get_by_role("link", name=NAME).click()
    assert page.evaluate("document.images[0].naturalWidth") == 7
    assert faults == []


def test_all_panes_of_a_comparison_show_the_same_place_at_full_size(browser, tmp_path):
    Image.new("L", (3000, 2000)).save(tmp_path / "a.png")
    row = Comparison(
        NAME, [Pane("Before", "a.png"), Pane(NAME, "a.png"), Pane("bad", None, NAME)], (3000, 2000), (0.7, 0.5)
    )
    (tmp_path / "report.html").write_text(render_comparisons({"Input": NAME}, [{"Settings": NAME}], [NAME], [row]))
    page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("console", lambda message: faults.append(message.text))
    page.goto((tmp_path / "report.html").as_uri())
    centres = "[...document.querySelectorAll('.pane')].map(each => each.scrollLeft + each.clientWidth / 2)"
    assert page.evaluate(centres) == pytest.approx([2100, 2100], abs=1)
    assert page.evaluate("[...document.images].map(each => [each.naturalWidth, each.width])") == [[3000, 3000]] * 2
    box = page.locator(".pane").first.bounding_box()
    page.mouse.move(box["x"] + 50, box["y"] + 50), page.mouse.down(), page.mouse.move(box["x"] + 150, box["y"] + 50)
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.evaluate(centres) == pytest.approx([2000, 2000], abs=2)
    page.mouse.up(), page.check("#whole")
    assert page.locator("img").first.bounding_box()["width"] == box["width"]
    assert (page.locator("h2").inner_text(), faults) == (NAME, [])
