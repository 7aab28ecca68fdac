"""Parquet whose rows are images."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data.datasets.sources import find_images, image_rows, paths_are_ids, read_chunk
from pipeline.data.storage.listing import list_input
from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.workflows.restore.parquet import holds_measurements
from tests.support import write_rows


def place(path):
    return Location.parse(str(path), "input")


def cells(*paths):
    return [path and {"bytes": path.encode(), "path": path} for path in paths]


@pytest.mark.parametrize(
    ("columns", "ids"),
    [
        ({"image": cells("a", "b", "c")}, ["a", "b", "c"]),
        ({"image": cells("a", "a", "c")}, ["t.parquet#0", "t.parquet#1", "t.parquet#2"]),
        ({"img": [b"a", None, b"c"]}, ["t.parquet#0", "t.parquet#1", "t.parquet#2"]),
        ({"image": cells("a", None, "c"), "id": [7, 8, 9], "status": ["ok", "failed", "ok"]}, ["7", "9"]),
    ],
)
def test_image_rows_are_those_that_degrade_reads(tmp_path, columns, ids):
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=2)
    listing, source = list_input(place(tmp_path)), find_images(place(tmp_path))
    by_path = paths_are_ids(source)
    read = [(chunk, each.row, each.id) for chunk in source.chunks for each in read_chunk(source.root, chunk, by_path)]
    assert list(image_rows(listing)) == read
    assert [name for _, _, name in read] == ids
    assert not holds_measurements(listing)


def test_table_with_y_holds_measurements_even_with_an_image_column(tmp_path):
    pq.write_table(pa.table({"image": cells("a"), "y": [[0.5]]}), tmp_path / "t.parquet")
    assert holds_measurements(list_input(place(tmp_path)))


def test_catalogue_has_no_image_rows(tmp_path):
    pq.write_table(pa.table({"caption": ["a"]}), tmp_path / "t.parquet")
    assert list(image_rows(list_input(place(tmp_path)))) == []


def entries(path):
    source = find_images(place(path))
    by_path = paths_are_ids(source)
    return [(chunk, each) for chunk in source.chunks for each in read_chunk(source.root, chunk, by_path)]


@pytest.mark.parametrize("column", ["jpg", "png", "WEBP"])
@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    "status", [None, ["success", "failed_to_download", "success", "failed_to_resize"], list("abcd")]
)
def test_failed_downloads_are_passed_over_and_the_key_is_the_id(tmp_path, column, statistics, status):
    columns = {"key": ["00", "01", "02", "03"], column: [b"a", None, b"c", None]} | (
        {"status": status} if status else {}
    )
    pq.write_table(pa.table(columns), tmp_path / "0.parquet", row_group_size=3, write_statistics=statistics)
    read = entries(tmp_path)
    assert [(each.id, each.content) for _, each in read] == [("00", b"a"), ("02", b"c")]
    assert list(image_rows(list_input(place(tmp_path)))) == [(chunk, each.row, each.id) for chunk, each in read]


def test_rows_of_several_formats_each_have_their_image(tmp_path):
    columns = {"__key__": ["a", "b"], "jpg": cells("a.jpg", None), "png": cells(None, "b.png")}
    pq.write_table(pa.table(columns), tmp_path / "0.parquet")
    assert [(each.id, each.content) for _, each in entries(tmp_path)] == [("a", b"a.jpg"), ("b", b"b.png")]


def test_key_beside_a_column_image_does_not_rename_the_rows(tmp_path):
    pq.write_table(pa.table({"key": ["k"], "image": cells("a.png"), "png": [b"mask"]}), tmp_path / "0.parquet")
    assert [(each.id, each.content) for _, each in entries(tmp_path)] == [("a.png", b"a.png")]


@pytest.mark.parametrize(
    ("columns", "ids"),
    [
        ({"image": cells("a", "b")}, ["a", "b"]),
        ({"jpg": [b"a", None], "key": ["0", "1"], "status": ["success", "failed_to_download"]}, ["0"]),
    ],
)
def test_listing_the_rows_does_not_read_the_images(tmp_path, columns, ids):
    file = tmp_path / "0.parquet"
    pq.write_table(pa.table(columns), file, use_dictionary=False)
    start = pq.read_metadata(file).row_group(0).column(0).data_page_offset
    with file.open("r+b") as stream:
        stream.seek(start)
        stream.write(b"\xff" * 8)
    assert [name for _, _, name in image_rows(list_input(place(tmp_path)))] == ids
    with pytest.raises(Refused):
        entries(tmp_path)


def test_class_comes_from_the_folder_unless_the_file_has_one(tmp_path):
    for name in ("10", "007", "sea%20lion", "__HIVE_DEFAULT_PARTITION__", "own"):
        own = {"label": "cat"} if name == "own" else {}
        write_rows(tmp_path / f"Label={name}" / "year=2020" / "0.parquet", [{"image": name.encode(), **own}])
    assert [each.label for _, each in entries(tmp_path)] == ["007", 10, None, "cat", "sea lion"]
