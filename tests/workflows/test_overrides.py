"""`overrides=FILE.csv` gives some files settings of their own, and the output remembers them."""

import shutil

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.configuration import build_config, read_arguments, to_arguments
from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.storage.location import Location
from pipeline.workflows.restore.overrides import Overrides
from tests.support import snapshot
from tests.workflows.archives import archive, details, levels, listed, redone, restore, written

pytestmark = pytest.mark.usefixtures("inline")

NAMES = ("a.png", "box 1/b.png", "box 1/c.tif", "box 10/Café [1].png", "=d.png", "e.jpg")


def test_only_the_files_whose_settings_change_are_redone_and_they_stay_so(tmp_path):
    scans, output, sheet = archive(tmp_path / "scans", *NAMES), tmp_path / "out", tmp_path / "fix.csv"
    restore(scans, output)
    first, before = levels(output / "images/box 1/c.tif.png"), written(output)
    sheet.write_text("path,strength,repair\nbox 1,0.5,\n*.tif,,none\na.png,1,noise\n./=d.png,2,\n")
    assert restore(scans, output, overrides=sheet).skipped == 3
    assert redone(output, before) == {"box 1/b.png.png", "box 1/c.tif.png", "=d.png.png"}
    np.testing.assert_array_equal(levels(output / "images/box 1/c.tif.png"), levels(scans / "box 1/c.tif"))
    restore(scans, tmp_path / "half", strength=0.5)
    np.testing.assert_array_equal(*(levels(each / "images/box 1/b.png.png") for each in (output, tmp_path / "half")))
    told = {row["path"]: (row["overrides"], row["repairs"]) for row in listed(output / "files.csv")}
    assert (told["box 1/c.tif"], told["'=d.png"]) == (("repair=none", ""), ("strength=2.0", "noise"))

    # A nightly run, after the masters have moved, and with a new file in a corrected folder.
    before, scans = written(output), archive(scans.rename(tmp_path / "moved"), "box 1/new.png")
    restore(scans, output, recheck=False)
    assert redone(output, before) == {"box 1/new.png.png"}
    assert details(output)["box 1/new.png"]["overrides"] == {"strength": 0.5}

    before = written(output)
    sheet.write_text("path,strength\nbox 1/c.tif,\n")
    restore(scans, output, overrides=sheet, recheck=False)
    assert redone(output, before) == {"box 1/c.tif.png"}
    np.testing.assert_array_equal(levels(output / "images/box 1/c.tif.png"), first)


def test_a_file_that_is_left_as_it_was_escapes_all_that_the_job_states(tmp_path):
    scans, output, sheet = archive(tmp_path / "scans", "a.png", "b.jpg"), tmp_path / "out", tmp_path / "fix.csv"
    Image.fromarray(np.eye(48, 56, dtype=bool)).save(tmp_path / "mask.png")
    sheet.write_text("path,repair\n*,none\n")
    stated = {
        "masks": tmp_path / "mask.png",
        "operator": {"kind": "downsample"},
        "noise": {"sigma": 0.1},
        "solver": "dps",
    }
    restore(scans, output, overrides=sheet, names="same", **stated)
    np.testing.assert_array_equal(levels(output / "images/a.png"), levels(scans / "a.png"))
    assert (output / "images/b.jpg").read_bytes() == (scans / "b.jpg").read_bytes()


def test_a_kernel_is_remembered_without_its_file_and_an_edited_copy_is_set_aside(tmp_path):
    scans, output, sheet = archive(tmp_path / "scans", "a.png"), tmp_path / "out", tmp_path / "fix.csv"
    restore(scans, output)
    Image.new("RGB", (9, 9)).save(output / "images/a.png.png")
    np.save(tmp_path / "k.npy", np.full((1, 3), 1 / 3))
    sheet.write_text(f"path,kernel,solver.steps\na.png,{tmp_path}/k.npy,1\n")
    restore(scans, output, overrides=sheet)
    assert details(output)["a.png"]["operator"]["kind"] == "blur"
    assert listed(output / "files.csv")[0]["overrides"] == f"kernel={tmp_path}/k.npy solver.steps=1"
    assert [levels(file).shape for file in output.glob("replaced/*/a.png.png")] == [(9, 9, 3)]
    (tmp_path / "k.npy").unlink()
    assert restore(scans, output).skipped == 1


def test_brackets_are_first_read_as_a_name_and_a_nightly_file_may_name_what_has_left(tmp_path):
    scans, output, sheet = (
        archive(tmp_path / "scans", "box 1/a.png", "box [1]/a.png", "=b.png"),
        tmp_path / "out",
        tmp_path / "fix.csv",
    )
    sheet.write_text("path,repair\nbox [1]/*.png,none\n./=b.png,none")
    restore(scans, output, overrides=sheet)
    assert {name for name, each in details(output).items() if "overrides" in each} == {"box [1]/a.png", "=b.png"}
    (scans / "=b.png").unlink()
    assert restore(scans, output, overrides=sheet).skipped == 2


def effects(tmp_path, content):
    (tmp_path / "fix.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    config = pipeline.RestoreConfig(input="/scans", output=tmp_path / "out", overrides=tmp_path / "fix.csv")
    overrides = Overrides(config, Location.parse(config.output, "output"))
    overrides.read([*NAMES, "Twin.png", "twin.png"], Location.parse("/scans", "input"))
    overrides.remember()
    shutil.rmtree(tmp_path / "out", ignore_errors=True)
    return {name: found for name in NAMES if (found := overrides.applied(ImageFile(name)).overrides)}


PLAIN = "path,strength,repair\nbox 10/Café [1].png,0.5,\nbox 1,,none\n"
SAVED = {
    "plain": PLAIN,
    "Excel's UTF-8": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's plain CSV": PLAIN.encode("cp1252"),
    "Excel's Unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "old Mac": PLAIN.replace("\n", "\r"),
    "German": "sep=;\n" + PLAIN.replace(",", ";").replace("0.5", "0,5"),
    "a quoted decimal comma": PLAIN.replace("0.5", '"0,5"'),
    "a title and empty rows": "Corrections, March,,\n,,\n\n" + PLAIN.replace("\n", ",,\n,,,\n"),
    "typed": 'Path , STRENGTH,Repair,Note\n BOX 10\\cafe\u0301 [1].PNG , .5\u00a0\n"/scans/box 1/",, None ,"a, b"',
    "patterns": "path,strength,repair\n*,,[noise]\n*caf?*,5E-1,\nbox ?,,[]",
}


@pytest.mark.parametrize("form", SAVED)
def test_the_file_is_read_as_people_and_spreadsheets_save_it(tmp_path, form):
    left = '{"repair": []}'
    expected = {"box 1/b.png": left, "box 1/c.tif": left, "box 10/Café [1].png": '{"strength": 0.5}'}
    assert effects(tmp_path, SAVED[form]) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,strenght\na.png,", 'the column "strenght" is not a setting. Did you mean strength'),
        ("path,format\na.png,tiff", 'the column "format" is for a whole job'),
        ("file,strength\na.png,2", 'has no column "path"'),
        ("path,strength\na.png,2\nbox 2,1\n*.gif,1", r'no file matches "box 2" \(row 3\), "\*.gif" \(row 4\)'),
        ("path,strength\nTWIN.png,2", "may be Twin.png or twin.png"),
        ("path,strength\na.png,0,5", 'row 2: "5" stands under no heading'),
        ("path;strength\na.png;1,500", "may mean 1.500 or 1500"),
        ("box 1,0.5\npath,strength\na.png,2", 'the row for "box 1" stands above the header'),
        ("path,strength,note\na.png,0,5", "may be 0 or 0.5"),
        ("path,strength\n,2", "row 2 has no path"),
        ("path,strength,Strength\na.png,1,2", 'the column "strength" twice'),
        ("path,strength\na.png,much", 'row 2: strength is "much"'),
        ("path,repair\na.png,nosie", 'row 2: repair: "nosie"'),
        ("path,operator\na.png,blur", "row 2: the operator blur needs a kernel"),
        ('path,strength\n"a.png,2\nbox 1,1', "quotes do not match"),
        (b"PK\x03\x04 a workbook", "is not a CSV file"),
    ],
)
def test_a_fault_in_the_file_is_named(tmp_path, content, message):
    with pytest.raises(pipeline.Refused, match=message):
        effects(tmp_path, content)
    assert snapshot(tmp_path).keys() == {(tmp_path / "fix.csv").relative_to(tmp_path)}


@pytest.mark.parametrize(
    "settings",
    [
        {"names": "same", "format": "png", "repair": "none", "strength": 1e-5},
        {"names": "same", "solver": {"kind": "dps", "steps": 9}, "noise": {"sigma": 0.1}, "masks": "[x] 'y"},
        {"operator": {"kind": "chain", "operators": [{"kind": "blur", "sigma": 2}, "mask"]}, "recheck": False},
    ],
)
def test_the_command_that_the_review_page_shows_gives_the_same_config(settings):
    config = pipeline.RestoreConfig(input="null", output="a b", **settings)
    assert build_config(pipeline.RestoreConfig, read_arguments(to_arguments(config))) == config
