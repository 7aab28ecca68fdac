"""Names, formats, the list of files, the checksums, and `scorepipe verify`."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import pipeline
from pipeline.cli import main
from tests.support import crop, png, results, snapshot, write_rows
from tests.workflows.archives import CLEAN, archive, details, levels, listed, redone, restore, scan, written

pytestmark = pytest.mark.usefixtures("inline")


def verify(output, source=None, **settings):
    return pipeline.verify(pipeline.VerifyConfig(output=output, input=source, **settings))


def flip_a_bit(file, place=-30):
    """As a disk would: its size and its time stay."""
    status, content = file.stat(), bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_same_names_keep_each_format_and_name_one_that_cannot_be_written(tmp_path):
    scans, output = archive(tmp_path / "scans", "a.TIFF", "a.jpeg", "box/a.png", "b.gif"), tmp_path / "out"
    summary = restore(scans, output, names="same", compression="lzw")
    formats = {name: Image.open(output / "images" / name).format for name in written(output)}
    assert formats == {"a.TIFF": "TIFF", "a.jpeg": "JPEG", "box/a.png": "PNG", "b.gif.png": "PNG"}
    assert tifffile.TiffFile(output / "images/a.TIFF").pages.first.compression.name == "LZW"
    assert "Left out of the copy of b.gif: the original's file format." in str(summary)
    assert restore(scans, output, names="same", compression="lzw").skipped == 4


def test_same_names_in_one_format_change_only_the_extension(tmp_path):
    restore(archive(tmp_path / "scans", "a.jpg", "b.tiff", "c.1.png"), tmp_path / "out", names="same", format="tiff")
    assert written(tmp_path / "out").keys() == {"a.tif", "b.tiff", "c.1.tif"}


@pytest.mark.parametrize(("names", "kind"), [(("a.jpg", "a.tif"), "png"), (("a.gif", "a.gif.png"), "same")])
def test_names_that_would_collide_are_refused_before_anything_is_written(tmp_path, names, kind):
    with pytest.raises(pipeline.Refused, match=f"the copies of {names[0]} and {names[1]} one name"):
        restore(archive(tmp_path / "scans", *names, "other.png"), tmp_path / "out", names="same", format=kind)
    assert not (tmp_path / "out").exists()


def test_a_new_file_does_not_take_the_name_of_a_removed_originals_copy(tmp_path):
    scans = archive(tmp_path / "scans", "a.tif")
    restore(scans, tmp_path / "out", names="same", format="png")
    (scans / "a.tif").unlink()
    with pytest.raises(pipeline.Refused, match=r"a.jpg and a.tif \(restored earlier\)"):
        restore(archive(scans, "a.jpg"), tmp_path / "out", names="same", format="png")
    (tmp_path / "out/images/a.png").unlink()
    assert restore(scans, tmp_path / "out", names="same", format="png").ok == 1


def test_a_copy_that_would_be_a_folder_or_a_spread_map_fails_alone(tmp_path):
    scans = archive(tmp_path / "scans", "a.png", "a.png.png/b.png", "c.png")
    scan(scans / "c.png.spread", format="PNG")
    assert [name for name, _ in restore(scans, tmp_path / "out").failures] == ["a.png", "c.png.spread"]


def test_the_list_and_the_checksums_tell_of_every_file_whatever_its_name(tmp_path):
    names = ["=1+1.png", "back\\slash.png", 'line\n"break", é.png', "plain.png"]
    scans, output = archive(tmp_path / "scans", *names), tmp_path / "out"
    (scans / "bad.png").write_bytes(b"")
    restore(scans, output)
    rows = {row["path"]: row for row in listed(output / "files.csv")}
    assert list(rows) == ["'=1+1.png", names[1], "bad.png", *names[2:]]
    assert (rows["bad.png"]["status"], rows["bad.png"]["error"]) == ("failed", "the file is empty")
    plain, change = rows["plain.png"], levels(output / "images/plain.png.png") - np.float64(levels(scans / "plain.png"))
    assert (plain["copy"], plain["width"], plain["height"]) == ("images/plain.png.png", "56", "48")
    assert float(plain["changed"]) == pytest.approx(np.sqrt(np.mean(change**2)), rel=0.05)
    assert plain["original_sha256"] == hashlib.sha256((scans / "plain.png").read_bytes()).hexdigest()
    check = ["sha256sum", "--strict", "-c", "SHA256SUMS"]
    assert subprocess.run(check, cwd=output, capture_output=True, check=True).stdout.count(b": OK") == 4
    flip_a_bit(output / "images" / f"{names[2]}.png")
    assert subprocess.run(check, cwd=output, capture_output=True).returncode == 1


def test_verify_names_what_is_wrong_and_the_next_restore_redoes_it(tmp_path, capsys):
    scans, output = archive(tmp_path / "scans", *(f"{each}.bmp" for each in "abcdef")), tmp_path / "out"
    restore(scans, output)
    assert (str(verify(output, scans)), verify(output).exit_code) == ("All is intact: 6 copies and 6 originals.", 0)
    (output / "images/a.bmp.png").unlink()
    flip_a_bit(output / "images/b.bmp.png"), flip_a_bit(scans / "c.bmp")
    (scans / "d.bmp").unlink()
    scan(scans / "new.png"), scan(output / "images/stray.png"), (output / "images/.DS_Store").write_text("a browser's")
    assert main(["verify", f"output={output}", f"input={scans}"]) == 3
    assert "Copies that are changed (1):\n  images/b.bmp.png" in capsys.readouterr().out
    assert {tuple(row.values()) for row in listed(output / "verification.csv")} == {
        ("images/a.bmp.png", "copy", "missing"),
        ("images/b.bmp.png", "copy", "changed"),
        ("images/stray.png", "copy", "unaccounted for"),
        ("c.bmp", "original", "changed"),
        ("d.bmp", "original", "missing"),
        ("new.png", "original", "unaccounted for"),
    }
    verify(output)
    before, old = written(output), snapshot(output / "images")
    restore(scans, output, recheck=False)
    assert redone(output, before) == {"a.bmp.png", "b.bmp.png", "c.bmp.png", "new.png.png"}
    (aside,) = (output / "replaced").iterdir()
    assert snapshot(aside) == {name: old[name] for name in map(Path, ("b.bmp.png", "c.bmp.png"))}
    assert restore(scans, output, recheck=False).skipped == 6
    assert verify(output, scans).problems == {"unaccounted for copy": 1, "missing original": 1}


def test_a_changed_copy_stays_while_its_original_is_damaged(tmp_path):
    scans, output = archive(tmp_path / "scans", "a.png"), tmp_path / "out"
    restore(scans, output)
    flip_a_bit(output / "images/a.png.png")
    original, copies = (scans / "a.png").read_bytes(), snapshot(output / "images")
    (scans / "a.png").write_bytes(original[:99])
    verify(output)
    assert (restore(scans, output).exit_code, snapshot(output / "images")) == (3, copies)
    assert listed(output / "files.csv")[0]["status"] == "failed"
    (scans / "a.png").write_bytes(original)
    assert (restore(scans, output).exit_code, verify(output, scans).exit_code) == (0, 0)


def test_verifying_against_another_box_marks_nothing_to_be_done_again(tmp_path):
    scans, other = (
        archive(tmp_path / "scans", "a.png", "b.png", "c.png"),
        archive(tmp_path / "other", "b.png", "c.png", "a.png"),
    )
    restore(scans, tmp_path / "out")
    assert "may be another input" in str(verify(tmp_path / "out", other))
    assert restore(scans, tmp_path / "out").skipped == 3


def test_verify_refuses_what_is_no_restored_archive(tmp_path):
    with pytest.raises(pipeline.Refused, match="Give a folder that `scorepipe restore` wrote"):
        verify(tmp_path)


def test_one_mask_serves_a_whole_roll_unless_it_is_named_after_a_frame(tmp_path):
    scans = archive(tmp_path / "scans", "a.png", "b.png")
    for name in ("gate.png", "a.png"):
        Image.fromarray(np.eye(*CLEAN.shape[:2], dtype=bool)).save(tmp_path / name)
        restore(scans, tmp_path / f"with {name}", masks=tmp_path / name)
    kinds = [
        each["operator"]["kind"]
        for name in ["gate", "a"]
        for _, each in sorted(details(tmp_path / f"with {name}.png").items())
    ]
    assert kinds == ["mask", "mask", "mask", "identity"]
    assert verify(tmp_path / "with gate.png", scans).originals == 2


def test_a_table_of_images_is_restored_as_an_archive(tmp_path):
    ids = ["a.png", "../up", "box/c"]
    rows = [{"id": name, "image": {"bytes": png(crop(index)), "path": None}} for index, name in enumerate(ids)]
    table, output = write_rows(tmp_path / "table/train.parquet", rows, row_group_size=2).parent, tmp_path / "out"
    assert restore(table, output, repair="none").ok == 3
    copies = [levels(output / row["image"]["path"]) for _, row in sorted(results(output).items())]
    np.testing.assert_allclose(copies, [255 * crop(index).transpose(1, 2, 0) for index in (1, 0, 2)], atol=0.01)
    assert written(output).keys() == {"%..%2Fup.png", "a.png.png", "box/c.png"}
    moved = shutil.copytree(table, tmp_path / "moved")
    assert (restore(moved, output, repair="none").skipped, verify(output, moved).originals) == (3, 3)
