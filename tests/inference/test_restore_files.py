"""What a worker does for a large file, or for one of many pages."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

import pipeline
from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.storage.location import Location
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.copy_writer import CopyWriter
from pipeline.inference.tasks.folder_reader import FolderReader, ScanRow
from pipeline.inference.tasks.records import ResultRows
from pipeline.inference.tasks.restore_files import RestoreFilesTask
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Downsample
from pipeline.inverse.solvers import Auto
from tests.support import photograph, small_prior, with_noise
from tests.test_limits import png_header

PICTURE = Image.fromarray(photograph(16, 16))


def restore(tmp_path, name, operator=None, on_progress=lambda share: None, **context):
    folder = Location.parse(str(tmp_path), "input")
    restorer = ImageRestorer(Auto(steps=1), operator, Gaussian(sigma=0.1), {}, 1, 1, None, 0)
    copies, rows = CopyWriter(folder / "out"), ResultRows("a model", "png")
    task = RestoreFilesTask(FolderReader(folder, folder), {"": restorer}, copies, rows)
    context = WorkerContext(small_prior(), torch.device("cpu"), on_progress, **context)
    return task([ScanRow(ImageFile(name, None), "", 1)], context)[0]


@pytest.mark.parametrize("name", ["pages.tif", "pages.png"])
def test_each_page_is_an_equal_share_of_its_files_progress(tmp_path, name):
    PICTURE.save(tmp_path / name, save_all=True, append_images=[PICTURE.rotate(angle) for angle in (90, 180, 270)])
    shares = []
    assert restore(tmp_path, name, on_progress=shares.append)["status"] == "ok"
    assert shares == sorted(shares)
    assert {0.25, 0.5, 0.75, 1} <= set(shares)


def test_a_file_whose_result_would_be_too_large_fails_by_its_header(tmp_path):
    (tmp_path / "a.png").write_bytes(png_header(12_000, 12_000))
    assert "its result would have 576,000,000 pixels" in restore(tmp_path, "a.png", Downsample())["error"]


@pytest.mark.parametrize(("operator", "together"), [(None, True), (Downsample(), False)])
def test_a_worker_holds_one_large_result_at_a_time(tmp_path, monkeypatch, operator, together):
    monkeypatch.setattr("pipeline.inference.tasks.restore_files.LARGE_PIXELS", 16 * 16)
    meeting, met = threading.Barrier(2), []

    def compute(work):
        try:
            met.append(meeting.wait(30 if together else 0.5))
        except threading.BrokenBarrierError:
            assert not together
        return work()

    for name in "ab":
        PICTURE.save(tmp_path / f"{name}.png")
    with ThreadPoolExecutor(2) as threads:
        rows = list(threads.map(lambda name: restore(tmp_path, f"{name}.png", operator, compute=compute), "ab"))
    assert [row["status"] for row in rows] == ["ok", "ok"]
    assert bool(met) == together


def test_the_report_shows_the_same_part_of_a_large_picture_without_decoding_it(tmp_path, monkeypatch):
    def shown(output):
        config = pipeline.RestoreConfig(input=tmp_path / "scans", output=tmp_path / output, engine="inline")
        pipeline.restore(config)
        return re.findall(r"data:image/[^\"]+", (tmp_path / output / "report.html").read_text())

    (tmp_path / "scans").mkdir()
    Image.fromarray(with_noise(photograph(32, 48), 15)).save(tmp_path / "scans" / "a.png")
    decoded = shown("small")
    monkeypatch.setattr("pipeline.evaluation.review.previews.STORED_DETAIL_PIXELS", 0)
    monkeypatch.delattr("pipeline.evaluation.report.before_after.detail")
    assert shown("large") == decoded
    assert len(set(decoded)) >= 2
