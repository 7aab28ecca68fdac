"""Making a review page, and using it in Chromium."""

import csv
import io
import os
import shutil
from contextlib import contextmanager

import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from pipeline.evaluation.review.sheet import Entry

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET, chromium_sandbox=os.geteuid() != 0)


def entry(file_id, **fields):
    copy = f"images/{file_id}.png"
    return Entry(
        file_id, "ok", None, copy, file_id, 1.0, (), ("noise",), (), 5.0, None, 1, "0" * 64, {}, None
    )._replace(**fields)


class Reviewer:
    """`faults` gathers script errors, breaches of the page's policy, and requests for anything but a file."""

    def __init__(self, context):
        self.page, self.faults = context.new_page(), []
        self.page.set_default_timeout(30_000)
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", lambda said: "ERR_FILE_NOT_FOUND" in said.text or self.faults.append(said.text))
        self.page.on("request", lambda each: each.url.startswith(("file:", "blob:")) or self.faults.append(each.url))

    def open(self, output):
        self.page.goto((output / "review.html").as_uri())
        expect(self.page.locator("#count")).to_contain_text("file", timeout=60_000)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def text(self, selector):
        return self.page.locator(selector).text_content()

    def shown(self):
        """The paths of the cells in sight."""
        return self.page.locator(".cell").evaluate_all("cells => cells.map(cell => cell.title)")

    def search(self, words):
        self.press("/")
        self.page.keyboard.insert_text(words)
        self.press("Enter")

    def redo(self, strength="", repair="", other=""):
        self.press("r")
        for text in (strength, repair, other):
            self.press("Control+a", "Delete")
            self.page.keyboard.insert_text(text)
            self.press("Tab")
        self.press("Shift+Tab", "Enter")

    def seen(self):
        """The viewer's pixels on the screen, (H, W, 3), once its pictures have loaded."""
        stage = self.page.locator("#stage")
        expect(stage).to_have_attribute("aria-busy", "false", timeout=30_000)
        return self.screenshot(stage)

    def screenshot(self, locator):
        png = self.page.screenshot(clip=locator.bounding_box())
        return np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).astype(int)

    def save(self, file):
        """The rows of the saved overrides.csv."""
        with self.page.expect_download() as download:
            self.press("s")
        assert download.value.suggested_filename == "overrides.csv"
        download.value.save_as(file)
        self.press("Escape")
        with open(file, encoding="utf-8-sig", newline="") as text:
            return list(csv.reader(text))
