"""`recheck=false` reads only what is new, or has another size or time."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from pipeline.data.storage.location import Location
from pipeline.inference.engine import batching
from tests.support import noisy_row, snapshot, write_rows
from tests.workflows.archives import CLEAN, archive, redone, restore, scan, written

pytestmark = pytest.mark.usefixtures("inline")

XMP = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" dc:source="{}"/></rdf:RDF></x:xmpmeta>'
)


@pytest.fixture
def opened(monkeypatch):
    """The paths of all files that are read."""
    paths, real = [], Location.open
    monkeypatch.setattr(Location, "open", lambda file: paths.append(file.path) or real(file))
    return paths


def images(paths):
    return {os.path.basename(path) for path in paths if "/scans" in path or "/images/" in path}


def test_with_nothing_to_do_no_image_is_read_and_nothing_is_written(tmp_path, opened):
    scans, output = archive(tmp_path / "scans", "a.png", "box/b.tif"), tmp_path / "out"
    scan(scans / "no extension", format="PNG"), (scans / "a.xmp").write_text(XMP.format("old"))
    restore(scans, output)
    before = snapshot(output)
    opened.clear()
    assert "Nothing to do: 3 images" in str(restore(scans, output, recheck=False))
    assert (images(opened), snapshot(output)) == (set(), before)
    restore(scans, output)
    assert images(opened) == {"a.png", "b.tif", "no extension", "a.xmp"}


def test_a_new_file_mask_or_sidecar_and_a_lost_copy_are_noticed(tmp_path):
    scans, masks, output = (
        archive(tmp_path / "scans", *(f"{each}.png" for each in "abcde")),
        tmp_path / "m",
        tmp_path / "out",
    )
    masks.mkdir(), Image.fromarray(np.eye(*CLEAN.shape[:2], dtype=bool)).save(masks / "a.png")
    restore(scans, output, masks=masks, recheck=False)
    before = written(output)
    Image.fromarray(np.eye(*CLEAN.shape[:2], 3, dtype=bool)).save(masks / "a.png")
    (scans / "b.png.xmp").write_text(XMP.format("A new credit"))
    scan(scans / "c.png", 99), scan(scans / "new.png"), (output / "images/d.png.png").unlink()
    summary = restore(scans, output, masks=masks, recheck=False)
    assert (summary.skipped, summary.ignored) == (1, 0)
    assert redone(output, before) == {f"{each}.png.png" for each in ("a", "b", "c", "d", "new")}
    assert b"A new credit" in (output / "images/b.png.png").read_bytes()


def test_masters_that_were_copied_elsewhere_are_read_once_more_and_never_redone(tmp_path, opened):
    output = tmp_path / "out"
    restore(archive(tmp_path / "old", "a.png", "b.png"), output)
    before, scans = written(output), shutil.copytree(tmp_path / "old", tmp_path / "scans", copy_function=shutil.copy)
    for expected in ({"a.png", "b.png"}, set()):
        opened.clear()
        assert (restore(scans, output, recheck=False).skipped, images(opened)) == (2, expected)
    assert not redone(output, before)


def test_damage_that_a_full_check_found_is_not_trusted_away(tmp_path):
    scans, output = archive(tmp_path / "scans", "a.png", "b.png"), tmp_path / "out"
    restore(scans, output)
    status = (scans / "a.png").stat()
    (scans / "a.png").write_bytes(bytes(status.st_size))
    os.utime(scans / "a.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [restore(scans, output, recheck=each).failed for each in (False, True, False)] == [0, 1, 1]


def test_of_measurements_only_new_files_and_row_groups_with_a_failure_are_read(tmp_path, monkeypatch):
    rows, output = [noisy_row(0), noisy_row(1, y_shape=[3, 16, 17]), noisy_row(2)], tmp_path / "out"
    table = write_rows(tmp_path / "rows/a.parquet", rows, row_group_size=1).parent
    restore(table, output)
    write_rows(table / "b.parquet", [noisy_row(3)])
    read, real = [], batching.read_measurements
    monkeypatch.setattr(
        batching, "read_measurements", lambda layout, chunk: read.append(chunk[:2]) or real(layout, chunk)
    )
    summary = restore(table, output, recheck=False)
    assert (summary.ok, summary.skipped, summary.failed, read) == (3, 2, 1, [("a.parquet", 1), ("b.parquet", 0)])
    write_rows(table / "b.parquet", [noisy_row(3, 9)])
    assert restore(table, output, recheck=False).skipped == 2
