import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from pipeline.evaluation.report.render import Group, Item, Metric, Report, Section, render

LEVELS = np.random.default_rng(0).integers(60, 200, (3, 32, 40))
IMAGE = np.float32(LEVELS / 255)


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.elements, self.chunks = [], []
        self.feed(render(report))
        self.text = " ".join(" ".join(self.chunks).split())
        self.images = [attributes for tag, attributes in self.elements if tag == "img"]

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag not in ("style", "title"):
            self.chunks.append(data)

    def pixels(self, index):
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(self.images[index]["src"].partition(",")[2]))))


def showing(*pictures):
    return Report("Restored", {}, sections=[Section("Rows", "", [Item("a", each, {}) for each in pictures])])


def saying(text):
    items = [Item(text, {text: IMAGE}, {text: text}), Item(text, {text: IMAGE, "Truth": IMAGE}, {})]
    parts = [Metric(text, 1, None, text)], [Group(text, 1, {text: 1})], [Section(text, text, items)]
    return Report(text, {text: text}, *parts, [(text, text)], 1, text)


def test_the_page_shows_the_numbers_and_the_failures():
    metrics = [Metric("PSNR", 28.4567, (28.1, 28.8), "dB"), Metric("SSIM", 0.91234, None, "")]
    groups = [Group("blur", 1200, {"PSNR": 27.0, "SSIM": None, "FID": None}), Group("mask", 3, {"SSIM": 0.5})]
    report = Report("Restored", {"Model": "photo"}, metrics, groups, [], [("a.jpg", "cut short")], 2500, "seed: 7")
    text = Page(report).text
    assert "Model photo PSNR 28.46 dB 95%: 28.10 to 28.80 SSIM 0.9123" in text
    assert "Rows PSNR SSIM blur 1,200 27.00 – mask 3 – 0.5000" in text
    assert "The first 1 of 2,500. Id Cause a.jpg cut short" in text
    assert "seed: 7" in text


def test_empty_parts_are_left_out():
    assert Page(Report("Nothing", {}, [], [], [Section("Worst rows", "By PSNR", [])], [], 0, "")).text == "Nothing"


def test_users_text_is_never_markup():
    text = '"><b title="x">&amp;</pre></title>{{ 7 * 7 }}'
    page = Page(saying(text))
    assert [tag for tag, _ in page.elements] == [tag for tag, _ in Page(saying("plain")).elements]
    assert page.text == Page(saying("plain")).text.replace("plain", text)


def test_a_file_name_that_is_not_utf8_can_be_saved():
    assert rb"caf\udce9" in render(saying("caf\udce9")).encode()


def test_the_page_needs_nothing_else():
    page = Page(saying("plain"))
    links = [value for _, attributes in page.elements for name, value in attributes.items() if name in ("src", "href")]
    assert len(links) >= 3
    assert all(link.startswith(("data:image/", "#")) for link in links)
    assert not {"script", "link"} & {tag for tag, _ in page.elements}


def test_small_pictures_keep_their_exact_pixels_and_are_enlarged_crisply():
    page = Page(showing({"Measurement": IMAGE[:, ::4, ::4], "Result": IMAGE}))
    np.testing.assert_array_equal(page.pixels(0), LEVELS[:, ::4, ::4].transpose(1, 2, 0))
    np.testing.assert_array_equal(page.pixels(1), LEVELS.transpose(1, 2, 0))
    assert [image["class"] for image in page.images] == ["crisp", "crisp"]


@pytest.mark.parametrize("array", [IMAGE[:2], np.stack([IMAGE, 1 - IMAGE, IMAGE]), IMAGE[0]])
def test_an_array_that_is_no_image_shows_its_first_plane(array):
    np.testing.assert_array_equal(Page(showing({"k-space": array})).pixels(0), LEVELS[0])


def test_odd_arrays_still_give_a_page(recwarn):
    sliver = np.full((1, 1, 5000), np.nan)
    page = Page(showing({"Vector": np.float32([0, 1, np.inf]), "Sliver": sliver, "Nothing": np.zeros((1, 0, 4))}, {}))
    assert page.pixels(0).tolist() == [[0, 255, 255]]
    assert page.pixels(1).shape == (1, 768)
    assert not recwarn


def test_large_pictures_of_pure_noise_stay_within_a_few_megabytes():
    noise = np.random.default_rng(0).random((3, 800, 900), np.float32)
    page = Page(showing(*[{"Measurement": noise, "Result": noise, "Truth": noise}] * 3))
    assert sum(len(image["src"]) for image in page.images) < 4.1e6
    height, width, _ = page.pixels(8).shape
    assert width > 300
    assert width / height == pytest.approx(9 / 8, abs=0.01)
