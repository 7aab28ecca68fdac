import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data.datasets.image_columns import class_names
from pipeline.data.datasets.sources import find_images, paths_are_ids, read_chunk
from pipeline.data.images.codec import decode
from pipeline.data.storage.listing import list_input
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow, Refused
from tests.support import crop, png, write_rows

IMAGE = png(crop(0))


def at(path):
    return Location.parse(str(path), "input")


def files(folder, names, content=IMAGE):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def entries(folder):
    source = find_images(at(folder))
    return [entry for chunk in source.chunks for entry in read_chunk(source.root, chunk, paths_are_ids(source))]


def test_dot_names_and_markers_are_skipped_but_a_cameras_underscore_is_not(tmp_path):
    files(
        tmp_path, ["_DSC1.JPG", "b/no-extension", "ü ß.png", ".hidden.png", ".git/a.png", "__MACOSX/a.png", "_SUCCESS"]
    )
    files(tmp_path, ["notes.txt"], b"BMW service history")
    assert [entry.id for entry in entries(tmp_path)] == ["_DSC1.JPG", "b/no-extension", "ü ß.png"]


def test_a_pattern_picks_files_and_folders_and_a_real_name_is_never_a_pattern(tmp_path):
    files(tmp_path, ["train-0/a.png", "train-1.png", "test-0.png", "[1]/a.png"])
    assert list_input(at(tmp_path / "train-*")).names == ["train-0/a.png", "train-1.png"]
    assert list_input(at(tmp_path / "[1]")).names == ["a.png"]
    with pytest.raises(Refused, match="holds no files"):
        list_input(at(tmp_path / "val-*"))


def test_reading_training_and_test_splits_together_is_pointed_out(tmp_path):
    files(tmp_path, ["train/a.png", "test/a.png"])
    assert "test and train" in find_images(at(tmp_path)).notes[0]
    assert find_images(at(tmp_path / "train")).notes == []


@pytest.mark.parametrize(
    ("paths", "ids"),
    [
        (["x", "y"], ["x", "y"]),
        (["x", "x"], ["a.parquet#0", "a.parquet#1"]),
        (["x", "../y"], ["a.parquet#0", "a.parquet#1"]),
        ([None, "y"], ["a.parquet#0", "a.parquet#1"]),
    ],
)
def test_a_rows_id_is_its_path_where_paths_tell_rows_apart(tmp_path, paths, ids):
    write_rows(tmp_path / "a.parquet", [{"img": {"bytes": IMAGE, "path": path}} for path in paths], row_group_size=1)
    assert [entry.id for entry in entries(tmp_path)] == ids


def test_plain_bytes_are_images_too_and_a_duplicated_id_is_refused(tmp_path):
    write_rows(tmp_path / "a.parquet", [{"Image": IMAGE}])
    assert [entry.content for entry in entries(tmp_path)] == [IMAGE]
    write_rows(tmp_path / "a.parquet", [{"image": IMAGE, "id": 1}] * 2)
    with pytest.raises(Refused, match='"1" is duplicated'):
        entries(tmp_path)


@pytest.mark.parametrize(
    ("metadata", "names"),
    [
        ({"info": {"features": {"label": {"names": ["cat", 7]}}}}, ["cat", "7"]),
        ({"info": {"features": {"label": [{"dtype": "int64"}]}}}, []),
        ({"info": None}, []),
        ([], []),
    ],
)
def test_class_names_are_read_where_the_metadata_has_them(tmp_path, metadata, names):
    table = pa.table({"image": [IMAGE], "label": [0]}, metadata={"huggingface": json.dumps(metadata)})
    pq.write_table(table, tmp_path / "a.parquet")
    assert class_names(at(tmp_path / "a.parquet")) == names


def test_failed_results_are_passed_over(tmp_path):
    rows = [
        {"id": 0, "status": "failed", "image": None},
        {"id": 1, "status": "ok", "image": {"bytes": IMAGE, "path": "1"}},
    ]
    write_rows(tmp_path / "results" / "a.parquet", rows)
    assert [entry.id for entry in entries(tmp_path)] == ["1"]


def test_a_path_in_a_row_is_read_only_below_its_files_folder(tmp_path):
    files(tmp_path, ["private.png", "set/images/a.png"])
    paths = ["images/a.png", "../private.png", str(tmp_path / "private.png")]
    write_rows(tmp_path / "set" / "a.parquet", [{"image": {"bytes": None, "path": path}} for path in paths])
    assert [entry.content for entry in entries(tmp_path / "set")] == [IMAGE, b"", b""]


def test_a_link_to_an_image_that_was_never_fetched_fails_by_name(tmp_path):
    files(tmp_path, ["a.png"])
    for name in ("b.png", "notes"):
        (tmp_path / name).symlink_to(tmp_path / "cache" / name)
    first, second = entries(tmp_path)
    assert (first.content, second.id) == (IMAGE, "b.png")
    with pytest.raises(BadRow, match="a link to a file that does not exist"):
        decode(second.content)
