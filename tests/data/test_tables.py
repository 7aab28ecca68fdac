"""Delta tables, partitioned folders, and Parquet with no extension."""

import datetime
import json
import shutil
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.cli import main
from pipeline.data.datasets.measurements import find_measurements, look_up, read_measurements
from pipeline.data.datasets.sources import find_images, read_chunk
from pipeline.data.datasets.tables import MAX_IMAGES_OPENED
from pipeline.data.storage.listing import list_input
from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.workflows.restore.parquet import holds_measurements
from tests.support import NOISE, crop, noisy_row, png, results, snapshot, write_rows

TEXTS = pa.map_(pa.string(), pa.string())
CHECKPOINT = pa.schema(
    {
        "add": pa.struct({"path": pa.string(), "partitionValues": TEXTS}),
        "remove": pa.struct({"path": pa.string()}),
        "protocol": pa.struct({"minReaderVersion": pa.int32()}),
        "metaData": pa.struct(
            {"schemaString": pa.string(), "partitionColumns": pa.list_(pa.string()), "configuration": TEXTS}
        ),
    }
)
UUID = "80a083e8-7026-4e79-81be-64bd76c43a11"


def listing(path):
    return list_input(Location.parse(str(path), "input"))


def measured(file, *ids, **cells):
    write_rows(file, [{"id": each, "y": [0.5], "y_shape": [1, 1, 1], **cells} for each in ids])


def rows(path):
    assert holds_measurements(listing(path))
    found = find_measurements(listing(path), [], None)
    return [row for shard in found.shards for chunk in shard for row in read_measurements(found.layout, chunk)]


def carried(path):
    return {row.id: {name: cell[0].as_py() for name, cell in row.carried.items()} for row in rows(path)}


def header(configuration=None, features=None, **partitions):
    schema = json.dumps(
        {"type": "struct", "fields": [{"name": name, "type": kind} for name, kind in partitions.items()]}
    )
    protocol = {"minReaderVersion": 3, "readerFeatures": features} if features else {"minReaderVersion": 1}
    metadata = {"schemaString": schema, "partitionColumns": list(partitions), "configuration": configuration or {}}
    return [{"protocol": protocol}, {"metaData": metadata}]


def add(path, **values):
    return {"add": {"path": quote(path), "partitionValues": values}}


def remove(path):
    return {"remove": {"path": quote(path)}}


def log(table, version, *actions, ending="json"):
    file = table / "_delta_log" / f"{version:020d}.{ending}"
    file.parent.mkdir(parents=True, exist_ok=True)
    if ending.endswith("json"):
        file.write_text("\n".join(map(json.dumps, actions)))
    else:
        pq.write_table(pa.Table.from_pylist(list(actions), CHECKPOINT), file)
    return file


@pytest.fixture
def table(tmp_path):
    """Only `kept` is live. Its folder's name has an escape, which the log escapes again."""
    table = tmp_path / "lake" / "table"
    for name in ("kept", "withdrawn", "uncommitted"):
        measured(table / "a%20b" / f"{name}.parquet", name)
    measured(table / "_change_data" / "cdc.parquet", "kept")
    log(table, 0, *header(), add("a%20b/kept.parquet"), add("a%20b/withdrawn.parquet"))
    log(table, 1, {"commitInfo": {}}, remove("a%20b/withdrawn.parquet"))
    return table


@pytest.mark.parametrize("way", ["lake", "lake/table", "lake/table/a%20b", "lake/*/*/*.parquet", "link"])
def test_only_live_rows_are_read_however_the_table_is_reached(table, tmp_path, way):
    (tmp_path / "link").symlink_to(table / "a%20b")
    assert list(carried(tmp_path / way)) == ["kept"]


def test_file_that_the_table_has_removed_is_refused_by_itself(table):
    with pytest.raises(Refused, match=r"no rows.*Delta"):
        rows(table / "a%20b" / "withdrawn.parquet")


@pytest.mark.parametrize("kind", ["single", "parts", "sidecar"])
def test_log_that_starts_at_a_checkpoint_is_read(table, kind):
    shutil.rmtree(table / "_delta_log")
    files = [add("a%20b/kept.parquet", box="1"), add("a%20b/withdrawn.parquet", box="2")]
    if kind == "single":
        log(table, 10, *header(box="long"), *files, remove("a%20b/kept.parquet"), ending="checkpoint.parquet")
    elif kind == "parts":
        log(table, 10, *files, ending="checkpoint.0000000001.0000000002.parquet")
        log(table, 10, *header(box="long"), ending="checkpoint.0000000002.0000000002.parquet")
    else:
        (table / "_delta_log" / "_sidecars").mkdir(parents=True)
        log(table, 0, *files, ending="parquet").rename(table / "_delta_log" / "_sidecars" / "s.parquet")
        actions = [*header(features=["v2Checkpoint"], box="long"), {"sidecar": {"path": "s.parquet"}}]
        log(table, 10, *actions, ending=f"checkpoint.{UUID}.json")
    log(table, 11, remove("a%20b/withdrawn.parquet"))
    log(table, 11, *header(), ending="checkpoint.0000000001.0000000003.parquet")
    assert carried(table) == {"kept": {"box": 1}}


def test_partition_values_come_from_the_log_with_their_types(tmp_path):
    measured(tmp_path / "Xq" / "0.parquet", "a")
    measured(tmp_path / "day=wrong" / "1", "b")
    files = add("Xq/0.parquet", day="2020-02-29", good="true"), add("day=wrong/1", day=None, good="")
    log(tmp_path, 0, *header(day="date", good="boolean"), *files)
    assert carried(tmp_path) == {
        "a": {"day": datetime.date(2020, 2, 29), "good": True},
        "b": {"day": None, "good": None},
    }


HIDING = {"add": add("a%20b/kept.parquet")["add"] | {"deletionVector": {"storageType": "u", "cardinality": 1}}}


@pytest.mark.parametrize(
    ("version", "actions", "message"),
    [
        (2, [HIDING, remove("a%20b/kept.parquet")], "deletion vectors"),
        (2, header({"delta.columnMapping.mode": "name"}), "column mapping"),
        (2, header(features=["catalogManaged"]), "catalogManaged"),
        (2, [{"protocol": {"minReaderVersion": 4}}], "reader version 4"),
        (2, [{"add": {"path": "s3://elsewhere/0.parquet"}}], "outside its folder"),
        (2, [add("lost.parquet")], "lacks its file lost.parquet"),
        (3, [{"commitInfo": {}}], "00002.json is missing"),
        (2, [], "00002.json is empty"),
        (2, [["add"]], "log cannot be read"),
        (2, [*header(box="long"), add("a%20b/kept.parquet", box="x")], "log cannot be read"),
    ],
)
def test_delta_table_that_would_be_misread_is_refused_by_name(table, version, actions, message):
    log(table, version, *actions)
    with pytest.raises(Refused, match=f"Delta table.*{message}"):
        rows(table)


def test_features_that_are_allowed_but_unused_are_no_obstacle(table):
    log(table, 2, *header({"delta.columnMapping.mode": "none"}, ["deletionVectors", "columnMapping"]))
    assert list(carried(table)) == ["kept"]


def test_text_that_a_delete_rewrote_as_views_is_carried(tmp_path):
    views = {"site": pa.array(["n"], pa.string_view()), "tags": pa.array([["t"]], pa.list_(pa.string_view()))}
    pq.write_table(pa.table({"id": ["a"], "y": [[0.5]], "y_shape": [[1, 1, 1]], **views}), tmp_path / "0.parquet")
    measured(tmp_path / "1.parquet", "b", site="s", tags=["u"])
    assert carried(tmp_path) == {"a": {"site": "n", "tags": ["t"]}, "b": {"site": "s", "tags": ["u"]}}


def test_deleted_images_are_not_trained_on(tmp_path):
    for name in "ab":
        write_rows(tmp_path / f"{name}.parquet", [{"image": name.encode()}])
    log(tmp_path, 0, *header(label="string"), add("a.parquet", label="cat"), add("b.parquet", label="dog"))
    log(tmp_path, 1, remove("b.parquet"))
    source = find_images(listing(tmp_path).root)
    read = [(each.content, each.label) for chunk in source.chunks for each in read_chunk(source.root, chunk)]
    assert read == [(b"a", "cat")]


MARKERS = [
    ("Iceberg", "metadata/v3.metadata.json"),
    ("Iceberg", f"metadata/00001-{UUID}.metadata.json"),
    ("Hudi", ".hoodie/hoodie.properties"),
]


def mark(table, marker):
    (table / marker).parent.mkdir(parents=True)
    (table / marker).write_text("{}")


@pytest.mark.parametrize("way", ["", "table", "table/data", "table/data/*.parquet"])
@pytest.mark.parametrize(("name", "marker"), MARKERS)
def test_iceberg_and_hudi_are_refused_by_name(tmp_path, name, marker, way):
    measured(tmp_path / "table" / "data" / "0.parquet", "a", image=b"a")
    mark(tmp_path / "table", marker)
    with pytest.raises(Refused, match=name):
        rows(tmp_path / way)
    with pytest.raises(Refused, match=name):
        find_images(Location.parse(str(tmp_path / way), "input"))


@pytest.mark.parametrize("marker", [marker for _, marker in MARKERS] + ["_delta_log/junk"])
def test_catalogue_in_any_table_format_leaves_its_archive_readable(tmp_path, marker):
    write_rows(tmp_path / "catalogue" / "0.parquet", [{"caption": "a"}])
    mark(tmp_path / "catalogue", marker)
    (tmp_path / "a.png").write_bytes(png(crop(0)))
    assert not holds_measurements(listing(tmp_path))
    assert [chunk.name for chunk in find_images(listing(tmp_path).root).chunks] == ["a.png"]


def test_columns_in_folder_names_are_those_that_pyarrow_wrote(tmp_path):
    sites, boxes = ["São Paulo/a=b 5%+", None, ""], ["007", "12", "12"]
    columns = {"id": list("abc"), "y": [[0.5]] * 3, "y_shape": [[1, 1, 1]] * 3, "site": sites, "box": boxes}
    pq.write_to_dataset(pa.table(columns), tmp_path, partition_cols=["site", "box"])
    expected = {name: {"site": site, "box": box} for name, site, box in zip("abc", sites, boxes, strict=True)}
    assert carried(tmp_path) == expected
    assert carried(tmp_path / "site=" / "box=12") == {"c": expected["c"]}


def test_folder_whose_name_is_taken_changes_no_column_and_is_not_lost(tmp_path):
    measured(tmp_path / "SITE=north" / "year=2020" / "model=v1" / "noise=low" / "0.parquet", "a", site="x", year=2020)
    kept = {"site": "x", "year": 2020, "partition_SITE": "north", "partition_model": "v1", "partition_noise": "low"}
    assert carried(tmp_path) == {"a": kept}
    assert rows(tmp_path)[0].noise is None


def test_folder_takes_the_type_that_other_files_give_its_column(tmp_path):
    measured(tmp_path / "old.parquet", "a", year=2019)
    measured(tmp_path / "year=2020" / "0.parquet", "b")
    assert carried(tmp_path) == {"a": {"year": 2019}, "b": {"year": 2020}}
    measured(tmp_path / "year=later" / "0.parquet", "c")
    with pytest.raises(Refused, match="disagree on the column year"):
        rows(tmp_path)


def test_table_may_be_partitioned_by_id_and_noise(tmp_path):
    columns = {"id": ["a", "b"], "y": [[0.5]] * 2, "y_shape": [[1, 1, 1]] * 2, "noise": [NOISE] * 2}
    pq.write_to_dataset(pa.table(columns), tmp_path, partition_cols=["noise", "id"])
    assert {row.id: json.loads(row.noise) for row in rows(tmp_path)} == dict.fromkeys("ab", json.loads(NOISE))
    assert list(look_up(find_measurements(listing(tmp_path), [], None), ["b"])) == ["b"]
    pq.write_to_dataset(pa.table(columns), tmp_path, partition_cols=["noise", "id"])
    with pytest.raises(Refused, match="duplicated"):
        rows(tmp_path)


@pytest.mark.usefixtures("inline")
def test_rows_that_were_stored_without_their_folders_column_gain_it_and_are_not_redone(tmp_path, prior_folder):
    folders = {"a": "site=north", "b": "site=__HIVE_DEFAULT_PARTITION__", "c": "site=south"}
    for index, name in enumerate(folders):
        write_rows(tmp_path / "in" / name / "0.parquet", [noisy_row(name, index)])
    command = ["restore", f"input={tmp_path}/in", f"output={tmp_path}/out", f"model={prior_folder}"]
    assert main([*command, "limit=2"]) == 0
    before = results(tmp_path / "out")
    for name, folder in folders.items():
        (tmp_path / "in" / name).rename(tmp_path / "in" / folder)
    assert main(command) == 0
    after = results(tmp_path / "out")
    assert {name: row.pop("site") for name, row in after.items()} == {"a": "north", "b": None, "c": "south"}
    assert {name: after[name] for name in before} == before
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["counts"]["skipped"] == 2
    stored = snapshot(tmp_path / "out" / "results")
    assert main(command) == 0
    assert snapshot(tmp_path / "out" / "results") == stored


def test_parquet_is_known_by_its_content_where_it_has_no_extension(tmp_path):
    names = ["000000_0", "v1.2/20240101_00001_abc", "part-0.c000", "a.parquet.gzip", "b.parquet"]
    for name in [*names, "b.parquet.tmp"]:
        measured(tmp_path / name, name)
    (tmp_path / "README").write_text("words")
    (tmp_path / "000001_0").touch()
    assert sorted(carried(tmp_path)) == sorted(names)
    assert list(carried(tmp_path / "b.parquet.tmp")) == ["b.parquet.tmp"]
    (tmp_path / "000001_0").write_bytes((tmp_path / "000000_0").read_bytes()[:100])
    with pytest.raises(Refused, match="000001_0 is truncated"):
        rows(tmp_path)


def test_search_for_parquet_opens_few_of_an_archives_files(tmp_path, monkeypatch):
    image, opened, real = png(crop(0)), [], Location.open
    for index in range(2 * MAX_IMAGES_OPENED):
        for ending in ("", ".png", ".png.xmp"):
            (tmp_path / f"{index}{ending}").write_bytes(image)
    monkeypatch.setattr(Location, "open", lambda file: opened.append(file.name) or real(file))
    assert not holds_measurements(listing(tmp_path))
    assert len(opened) == MAX_IMAGES_OPENED
    measured(tmp_path / "z.parquet", "a")
    assert list(carried(tmp_path)) == ["a"]
