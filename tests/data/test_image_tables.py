"""Parquet whose rows are images."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data.datasets.sources import find_images, image_rows, paths_are_ids, read_chunk
from pipeline.data.storage.location import Location, list_input
from pipeline.workflows.restore.parquet import holds_measurements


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
