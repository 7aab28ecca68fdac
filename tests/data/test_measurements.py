import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data.datasets.measurements import find_measurements, look_up, read_measurements
from pipeline.data.results.schemas import result_schema, to_table
from pipeline.data.storage import parquet
from pipeline.data.storage.listing import list_input
from pipeline.data.storage.location import Location
from pipeline.errors import Refused, Stopped
from tests.support import write_rows

Y = [0, 0.25, 0.5, 1]
ROW = {"id": "a", "y": Y, "y_shape": [1, 2, 2]}


def find(path, limit=None):
    return find_measurements(list_input(Location.parse(str(path), "input")), ["mask", "kernel"], limit)


def read(path, limit=None):
    found = find(path, limit)
    return [row for shard in found.shards for chunk in shard for row in read_measurements(found.layout, chunk)]


def read_one(tmp_path, **columns):
    pq.write_table(pa.table({name: [value] for name, value in ROW.items()} | columns), tmp_path / "a.parquet")
    (row,) = read(tmp_path)
    return row


@pytest.mark.parametrize(
    "columns",
    [
        {"y": pa.array([Y], pa.list_(pa.float32()))},
        {"y": pa.array([Y], pa.large_list(pa.float64()))},
        {"y": pa.array([Y], pa.list_(pa.float32(), 4))},
        {"y": pa.array([Y], pa.list_view(pa.float32()))},
        {"y": pa.array([np.float16(Y)], pa.list_(pa.float16()))},
        {"y": pa.array([[[Y[:2], Y[2:]]]])},
        {"y": pa.FixedShapeTensorArray.from_numpy_ndarray(np.reshape(Y, (1, 1, 2, 2)))},
        {"y_shape": pa.array([[1, 2, 2]], pa.list_(pa.uint8(), 3))},
        {"y_shape": pa.array([[1.0, 2.0, 2.0]])},
        {"id": pa.array(["a"], pa.large_string())},
        {"id": pa.array(["a"]).dictionary_encode()},
        {name: pa.nulls(1) for name in ("operator", "noise", "mask", "mask_shape", "x_shape", "truth")},
        {"operator": [""], "kernel": pa.nulls(1, pa.list_(pa.float32())), "truth": [{"bytes": None, "path": None}]},
    ],
)
def test_any_list_type_number_width_and_empty_column_reads_like_the_plain_one(tmp_path, columns):
    plain, row = read_one(tmp_path), read_one(tmp_path, **columns)
    assert (row.fault, row.id, row.digest) == (None, "a", plain.digest)
    np.testing.assert_array_equal(row.tensors["y"], np.reshape(Y, (1, 2, 2)))


def test_columns_in_another_letter_case_are_not_mistaken_for_carried_ones(tmp_path):
    row = read_one(tmp_path, Mask=[[1, 0, 0, 1]], MASK_SHAPE=[[2, 2]], **{" Noise": ['{"sigma": 0.1}']})
    assert (row.carried, json.loads(row.noise)) == ({}, {"sigma": 0.1})
    np.testing.assert_array_equal(row.tensors["mask"], np.eye(2))
    with pytest.raises(Refused, match='both the columns "y" and "Y"'):
        read_one(tmp_path, Y=[Y])


def test_equal_settings_share_a_batch_however_they_are_written(tmp_path):
    spellings = [
        '{"kind":"blur","sigma":1}',
        ' {"sigma": 1, "kind": "blur"}',
        {"kind": "blur", "sigma": 1, "size": None},
    ]
    assert len({read_one(tmp_path, operator=[each]).batch_key for each in spellings}) == 1


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"y": pa.nulls(1, pa.list_(pa.float32()))}, "y is null"),
        ({"y": ["0 1"]}, "list of numbers"),
        ({"y": [["0"] * 4]}, "list of numbers"),
        ({"y_shape": [[10**6, 10**6]]}, "the limit is"),
        ({"y_shape": [[-1, 2, -2]]}, "positive integers"),
        ({"mask": [[True]]}, "mask has no mask_shape"),
        ({"operator": ["{'kind': 'blur'}"]}, "not JSON"),
        ({"operator": ["[" * 50_000]}, "not JSON"),
        ({"noise": [0.05]}, "JSON object"),
        ({"truth": ["a.png"]}, "struct<bytes, path>"),
    ],
)
def test_a_malformed_row_has_a_fault_that_names_its_cause(tmp_path, columns, cause):
    assert cause in read_one(tmp_path, **columns).fault


@pytest.mark.parametrize(
    "change",
    [
        {"y": [[0, 0.25, 0.5, 0.9]]},
        {"y_shape": [[1, 4, 1]]},
        {"noise": ['{"sigma": 1}']},
        {"operator": ['{"kind": "mask"}']},
        {"mask": [[True]], "mask_shape": [[1, 1]]},
        {"x": [Y]},
    ],
)
def test_the_digest_changes_with_the_rows_content(tmp_path, change):
    assert read_one(tmp_path, **change).digest != read_one(tmp_path).digest


@pytest.mark.parametrize(
    ("ids", "message"),
    [([1.0, 2.0], "string or an integer"), (["a", None], "rows have no id"), ([7, 7], '"7" is duplicated')],
)
def test_ids_must_be_present_whole_and_unique(tmp_path, ids, message):
    with pytest.raises(Refused, match=message):
        find(write_rows(tmp_path / "a.parquet", [ROW | {"id": each} for each in ids]))


def test_files_may_differ_in_their_ids_type_and_in_carried_columns(tmp_path):
    moment = pa.array([10**18 + 1], pa.timestamp("ns"))
    read_one(tmp_path, id=[7], taken=moment, weight=pa.array([1], pa.int8()))
    write_rows(tmp_path / "b" / "b.PARQUET", [ROW | {"weight": 0.5}])
    layout = find(tmp_path).layout
    table = to_table(
        [{"id": row.id, **row.carried} for row in read(tmp_path)], result_schema(layout.id_type, layout.carried)
    )
    assert table.select(["id", "weight"]).to_pydict() == {"id": ["7", "a"], "weight": [1, 0.5]}
    assert table["taken"].cast(pa.int64()).to_pylist() == [10**18 + 1, None]


def test_limit_takes_the_first_rows_and_a_row_can_be_looked_up(tmp_path):
    write_rows(tmp_path / "a.parquet", [ROW | {"id": each, "y": [each] * 4} for each in range(300)], row_group_size=130)
    assert [row.id for row in read(tmp_path, limit=200)] == list(range(200))
    assert {key: row.tensors["y"].max() for key, row in look_up(find(tmp_path), {3, 299, 400}).items()} == {
        3: 3,
        299: 299,
    }


def test_a_huge_row_group_is_read_a_bounded_number_of_bytes_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 2**20)
    values = pa.FixedSizeListArray.from_arrays(np.zeros(40 * 2**16, np.float32), 2**16)
    pq.write_table(pa.table({"y": values}), tmp_path / "a.parquet")
    sizes = [batch.nbytes for batch in parquet.read_batches(Location.parse(str(tmp_path / "a.parquet"), ""), 0)]
    assert sum(sizes) >= 10 * 2**20
    assert max(sizes) < 1.1 * 2**20


def test_a_later_format_version_is_refused(tmp_path):
    table = pa.Table.from_pylist([ROW]).replace_schema_metadata({"scorepipe.format_version": "2"})
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(Refused, match="format version 2"):
        find(tmp_path)


def test_a_file_that_is_rewritten_during_a_job_stops_it(tmp_path):
    write_rows(tmp_path / "a.parquet", [ROW | {"id": each} for each in "abcd"], row_group_size=2)
    found = find(tmp_path)
    write_rows(tmp_path / "a.parquet", [ROW | {"id": each} for each in "zabc"], row_group_size=2)
    with pytest.raises(Stopped, match=r"a\.parquet was rewritten"):
        list(read_measurements(found.layout, found.shards[0][1]))
