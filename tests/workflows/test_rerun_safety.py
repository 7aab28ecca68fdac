"""A rerun never destroys a good result, and never leaves a bad one standing as good."""

import io
import json
import os
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

import pipeline
from pipeline.cli import main
from pipeline.data.images.codec import decode
from tests.support import ROOT, noisy_row, photograph, results, snapshot, with_noise, write_rows

pytestmark = pytest.mark.usefixtures("inline")


def box(folder, seed=0, names="abc"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names):
        Image.fromarray(with_noise(photograph(16, 16), 10, 100 * seed + index)).save(folder / f"{name}.png")
    return folder


def restore(source, output, **settings):
    return pipeline.restore(pipeline.RestoreConfig(input=source, output=output, **settings))


@pytest.mark.parametrize("fault", ["truncated", "unplugged"])
def test_the_copy_of_an_original_that_has_become_unreadable_is_kept(fault, tmp_path):
    scans, output = box(tmp_path / "scans"), tmp_path / "out"
    restore(scans, output)
    Image.open(output / "images/a.png.png").crop((0, 0, 9, 9)).save(output / "images/a.png.png")  # Edited by hand.
    copies, original = snapshot(output / "images"), (scans / "a.png").read_bytes()
    (scans / "a.png").unlink()
    if fault == "truncated":
        (scans / "a.png").write_bytes(original[:200])
    else:
        (scans / "a.png").symlink_to(tmp_path / "disk" / "a.png")
    for _ in range(2):
        summary = restore(scans, output)
        assert (summary.ok, summary.exit_code, snapshot(output / "images")) == (2, 3, copies)
        assert "Its copy from an earlier run is kept" in str(summary)
    (scans / "a.png").unlink()
    (scans / "a.png").write_bytes(original)
    assert (restore(scans, output).ok, snapshot(output / "images")) == (3, copies)


def test_kept_copies_stay_protected_when_every_original_has_failed(tmp_path):
    scans, output = box(tmp_path / "scans"), tmp_path / "out"
    restore(scans, output)
    for file in scans.iterdir():
        file.write_bytes(b"")
    assert restore(scans, output).failed == 3
    with pytest.raises(pipeline.Refused, match="3 of 3 compared names"):
        restore(box(tmp_path / "other", 1), output)


@pytest.mark.parametrize("job", ["restore", "degrade"])
@pytest.mark.parametrize(("names", "cause"), [("abc", "2 of 3 compared names"), ("xyz", "none of the names")])
def test_another_box_under_the_same_relative_path_is_refused(job, names, cause, tmp_path, monkeypatch, capsys):
    first, second = box(tmp_path / "box1"), box(tmp_path / "box2", 1, names)
    shutil.copy(first / "a.png", second / f"{names[0]}.png")  # The colour target that starts every box.
    command = [job, "input=.", f"output={tmp_path}/out"]
    monkeypatch.chdir(first)
    assert main(command) == 0
    before = snapshot(tmp_path / "out")
    monkeypatch.chdir(second)
    assert main(command) == 2
    assert cause in capsys.readouterr().err
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("job", ["restore", "degrade"])
def test_the_same_masters_at_a_new_place_go_on_with_what_is_new_or_changed(job, tmp_path, capsys):
    assert main([job, f"input={box(tmp_path / 'old')}", f"output={tmp_path}/out"]) == 0
    moved = box((tmp_path / "old").rename(tmp_path / "new"), 1, "c0")
    assert main([job, f"input={moved}", f"output={tmp_path}/out", "limit=1"]) == 0
    assert main([job, f"input={moved}", f"output={tmp_path}/out"]) == 0
    assert "4 images, of which 3 before this run" in capsys.readouterr().out
    assert json.loads((tmp_path / "out/_scorepipe.json").read_text())["input"]["resolved"] == str(moved)


def test_measurements_are_known_by_their_checksums_too(tmp_path, monkeypatch):
    for folder, first in {"one": 0, "moved": 0, "other": 5}.items():
        write_rows(tmp_path / folder / "rows.parquet", [noisy_row(index, first + index) for index in range(2)])
    monkeypatch.chdir(tmp_path / "one")
    restore(".", tmp_path / "out")
    assert restore(tmp_path / "moved", tmp_path / "out").skipped == 2
    monkeypatch.chdir(tmp_path / "other")
    with pytest.raises(pipeline.Refused, match="2 of 2 compared names have other content"):
        restore(".", tmp_path / "out")


def test_a_bad_file_or_row_that_was_removed_no_longer_fails_the_job(tmp_path):
    scans, rows = box(tmp_path / "scans"), [noisy_row(0), noisy_row(1, y_shape=[3, 16, 17])]
    (scans / "bad.png").write_bytes(b"")
    table = write_rows(tmp_path / "rows.parquet", rows)
    jobs = {scans: tmp_path / "files", table: tmp_path / "rows"}
    assert [restore(*job).exit_code for job in jobs.items()] == [3, 3]
    assert restore(scans, jobs[scans], limit=1).failed == 1
    (scans / "bad.png").unlink()
    write_rows(table, rows[:1])
    assert [restore(*job).exit_code for job in jobs.items()] == [0, 0]
    assert json.loads((tmp_path / "files/summary.json").read_text())["counts"]["failed"] == 0


def without_recorded_sizes(output):
    """As the first release wrote its rows."""
    for part in (output / "results").glob("*.parquet"):
        table = pq.read_table(part)
        details = [json.loads(each) for each in table["details"].to_pylist()]
        texts = [json.dumps({key: value for key, value in each.items() if key != "bytes"}) for each in details]
        pq.write_table(table.set_column(table.column_names.index("details"), "details", pa.array(texts)), part)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("kind", ["png", "tiff", "jpeg"])
def test_a_copy_that_is_cut_short_empty_or_gone_is_redone_and_an_edited_one_is_not(kind, released, tmp_path):
    scans, output = box(tmp_path / "scans", names="abcde"), tmp_path / "out"
    restore(scans, output, format=kind)
    if released:
        without_recorded_sizes(output)
    short, empty, gone, edited, _ = sorted((output / "images").iterdir())
    Image.open(edited).crop((0, 0, 9, 9)).save(edited)
    gone.with_suffix(".xmp").write_text("a sidecar with the copy's stem")
    expected = snapshot(output / "images")
    short.write_bytes(short.read_bytes()[:-40]), empty.write_bytes(b""), gone.unlink()
    assert restore(scans, output, format=kind).skipped == 2
    found, redone = snapshot(output / "images"), {file.relative_to(output / "images") for file in (short, empty, gone)}
    # Each copy that is written has an identity of its own, so only its pixels come again.
    for name in redone:
        np.testing.assert_array_equal(decode(found.pop(name)), decode(expected.pop(name)))
    assert found == expected


def test_a_whole_tiff_is_not_decoded_and_one_that_a_person_saved_in_another_form_is_left(tmp_path, monkeypatch):
    scans, output = box(tmp_path / "scans"), tmp_path / "out"
    restore(scans, output, format="tiff")
    without_recorded_sizes(output)
    tifffile.imwrite(output / "images/a.png.tif", np.full((4, 4), -5, np.int16))
    monkeypatch.delattr("pipeline.data.results.copies.decode_pages")
    assert restore(scans, output, format="tiff").skipped == 3


def png_of(rows, height, interlaced):
    chunks = {b"IHDR": struct.pack(">IIBBBBB", 8, height, 8, 0, 0, 0, interlaced), b"IDAT": zlib.compress(rows)}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in (chunks | {b"IEND": b""}).items()
    )


@pytest.mark.parametrize(
    ("widths", "interlaced"), [([8] * 9, 0), ([1, 1, 1, 1, 2, 2, 2, 2, 4, 4, 4, 4, 4, 4, 4, 8, 8, 8, 8], 1)]
)
def test_a_png_with_too_few_rows_fails_and_one_that_ends_in_black_does_not(widths, interlaced):
    rows = [b"\0" + b"\x80" * width for width in widths]
    assert decode(png_of(b"".join(rows), 9, interlaced)).min() > 0.5
    assert decode(png_of(b"".join(rows[:-1]) + bytes(9), 9, interlaced)).min() == 0
    with pytest.raises(pipeline.BadRow, match="damaged or cut short"):
        decode(png_of(b"".join(rows[:-1]), 9, interlaced))


def test_a_link_back_up_the_tree_is_passed_over_and_a_link_to_itself_fails_alone(tmp_path):
    scans = box(tmp_path / "scans", names="a")
    (box(scans / "inner", names="b") / "up").symlink_to("..")
    (scans / "above").symlink_to("..")
    (scans / "linked").symlink_to(box(tmp_path / "elsewhere", names="c"))
    (scans / "self.png").symlink_to("self.png")
    (scans / "self").symlink_to("self")
    restore(scans, tmp_path / "out")
    statuses = {name: row["status"] for name, row in results(tmp_path / "out").items()}
    assert statuses == {"a.png": "ok", "inner/b.png": "ok", "linked/c.png": "ok", "self.png": "failed"}


def test_a_job_goes_on_when_the_reader_of_its_messages_has_left(tmp_path):
    scans, (reading, writing) = box(tmp_path / "scans"), os.pipe()
    (scans / "notes.txt").write_text("The job mentions this file before it starts.")
    os.close(reading)
    command = [sys.executable, ROOT / "jobs/restore.py", f"input={scans}", f"output={tmp_path}/out", "engine=inline"]
    assert subprocess.run(command, stdout=writing, stderr=writing).returncode == 0
    os.close(writing)
    assert len(results(tmp_path / "out")) == 3


def test_a_tiff_without_a_caption_gets_none(tmp_path):
    restore(box(tmp_path / "scans", names="a"), tmp_path / "out", format="tiff")
    page = tifffile.TiffFile(io.BytesIO((tmp_path / "out/images/a.png.tif").read_bytes())).pages.first
    assert "ImageDescription" not in page.tags
    assert page.tags["ImageHistory"].value.startswith("Restored by scorepipe")
    assert np.shape(page.asarray()) == (16, 16, 3)


def set_aside(output):
    return {file.name: file.read_bytes() for file in output.glob("replaced/*/*")}


def test_a_copy_is_never_overwritten_if_it_was_edited_or_its_original_has_changed(tmp_path):
    scans, output, sheet = box(tmp_path / "scans", names="abcd"), tmp_path / "out", tmp_path / "fix.csv"
    restore(scans, output, format="tiff", compression="none")
    without_recorded_sizes(output)
    edited = bytearray((output / "images/a.png.tif").read_bytes())
    edited[-1] ^= 1
    (output / "images/a.png.tif").write_bytes(edited)
    box(scans, 1, "b")  # Damage that still decodes, or another disk in the same place.
    (output / "images/c.png.jpg").write_bytes(b"a person's own export")
    old = {name: (output / "images" / name).read_bytes() for name in ("a.png.tif", "b.png.tif", "c.png.jpg")}
    sheet.write_text("path,strength\n*,2")
    assert "earlier copy of 3 files" in str(restore(scans, output, format="tiff", compression="none", overrides=sheet))
    assert set_aside(output) == old


def test_an_original_that_has_left_is_named_and_a_file_that_lost_both_fails_once(tmp_path):
    scans, output = box(tmp_path / "scans"), tmp_path / "out"
    restore(scans, output)
    (scans / "a.png").unlink()
    assert "a.png is no longer in the input" in str(restore(scans, output))
    assert "original_missing" in (output / "files.csv").read_text().splitlines()[1]
    (output / "images/a.png.png").write_bytes(b"")
    assert [(each.ok, each.exit_code) for each in (restore(scans, output), restore(scans, output))] == [(2, 3), (2, 0)]
    assert "a.png" not in (output / "SHA256SUMS").read_text()


def test_masters_that_gained_sidecars_as_they_moved_are_still_the_same(tmp_path):
    restore(box(tmp_path / "old"), tmp_path / "out")
    for name in "abc":
        (tmp_path / f"old/{name}.xmp").write_text("")
    assert restore((tmp_path / "old").rename(tmp_path / "new"), tmp_path / "out").ok == 3


def test_a_correction_that_was_killed_and_then_undone_leaves_the_first_picture(tmp_path, monkeypatch):
    scans, output, sheet = box(tmp_path / "scans", names="a"), tmp_path / "out", tmp_path / "fix.csv"
    restore(scans, output, noise={"sigma": 0.04})
    first = decode((output / "images/a.png.png").read_bytes())
    sheet.write_text("path,strength\na.png,3")
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.inference.tasks.restore_files.stamp_of", lambda scan: sys.exit("killed"))
        with pytest.raises(SystemExit):
            restore(scans, output, noise={"sigma": 0.04}, overrides=sheet)
    assert (decode((output / "images/a.png.png").read_bytes()) != first).any()
    sheet.write_text("path,strength\na.png,")
    restore(scans, output, noise={"sigma": 0.04}, overrides=sheet)
    np.testing.assert_array_equal(decode((output / "images/a.png.png").read_bytes()), first)
