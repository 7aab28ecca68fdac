import itertools
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data.results import store as module
from pipeline.data.results.schemas import result_schema
from pipeline.data.results.store import RowStore
from pipeline.data.storage.location import Location
from pipeline.errors import Refused, Stopped


def store(folder, id_type=None, confirm=lambda: None):
    opened = RowStore(Location.parse(str(folder), "output"), result_schema(id_type or pa.string()), "input_digest")
    opened.open(confirm)
    return opened


def row(row_id, digest="first", status="ok"):
    return {"id": row_id, "status": status, "input_digest": digest}


def write(folder, *rows):
    opened = store(folder)
    opened.add(rows)
    opened.flush()


def test_a_row_is_finished_only_if_it_succeeded_with_the_same_input(tmp_path):
    write(tmp_path, row("a"), row("b", status="failed"))
    finished = store(tmp_path).stored
    asked = [("a", "first"), ("a", "second"), ("b", "first"), ("c", "first")]
    assert [finished.has(*each) for each in asked] == [True, False, False, False]


def test_a_row_that_is_written_again_replaces_the_old_one(tmp_path):
    write(tmp_path, row("a"), row("b"))
    write(tmp_path, row("c"))
    write(tmp_path, row("b", "second"), row("c", "second"))
    table = pq.read_table(tmp_path).sort_by("id")
    assert table.select(["id", "input_digest"]).to_pydict() == {
        "id": list("abc"),
        "input_digest": ["first", "second", "second"],
    }
    assert len(list(tmp_path.iterdir())) == 2


def test_waiting_rows_are_written_once_their_time_is_up_though_no_more_arrive(tmp_path, monkeypatch):
    opened = store(tmp_path)
    opened.add([row("a")])
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(module, "FLUSH_SECONDS", -1)
    opened.add([])
    assert pq.read_table(tmp_path)["id"].to_pylist() == ["a"]


def test_ids_of_another_type_are_refused(tmp_path):
    write(tmp_path, row("1"))
    with pytest.raises(Refused, match="ids of another type"):
        store(tmp_path, pa.int64())


@pytest.mark.parametrize("goes_on", ["in the same process", "in the next run"])
def test_an_interrupt_after_any_change_to_storage_loses_and_doubles_no_row(tmp_path, monkeypatch, goes_on):
    write(tmp_path / "before", row("a"), row("b", status="failed"))
    write(tmp_path / "before", row("c"))
    wanted = [row("a"), row("b"), row("c", "second"), row("d")]

    def begin(folder):
        opened = store(folder)
        opened.add([each for each in wanted if not opened.stored.has(each["id"], each["input_digest"])])
        return opened

    def interrupting(change, left):
        def changed(*arguments):
            change(*arguments)
            if next(left) == 0:
                raise KeyboardInterrupt

        return changed

    for changes in range(3):
        folder = shutil.copytree(tmp_path / "before", tmp_path / str(changes))
        opened, left = begin(folder), itertools.count(changes, -1)
        with monkeypatch.context() as patch:
            for name in ("write", "remove"):
                patch.setattr(Location, name, interrupting(getattr(Location, name), left))
            with pytest.raises(KeyboardInterrupt):
                opened.flush()
        ids = pq.read_table(folder)["id"].to_pylist()
        assert len(ids) == len(set(ids))
        (opened if goes_on == "in the same process" else begin(folder)).flush()
        assert pq.read_table(folder, columns=list(wanted[0])).sort_by("id").to_pylist() == wanted


def test_a_writer_that_has_lost_its_lease_changes_nothing(tmp_path):
    def lost():
        raise Stopped("taken over")

    write(tmp_path, row("a"))
    opened = store(tmp_path, confirm=lost)
    opened.add([row("a", "second"), row("b")])
    with pytest.raises(Stopped):
        opened.flush()
    assert pq.read_table(tmp_path)["input_digest"].to_pylist() == ["first"]


def test_keys_that_end_in_zero_bytes_are_found(tmp_path):
    """NumPy's byte strings drop those, and about one key in 256 has one."""
    write(tmp_path, *(row(str(index), str(index)) for index in range(2000)))
    stored = store(tmp_path).stored
    assert all(stored.has(str(index), str(index)) and stored.part_of(str(index)) == 0 for index in range(2000))
    assert not any(stored.has(str(index), "other") or stored.part_of(f"x{index}") == 0 for index in range(2000))


def test_an_id_that_is_there_twice_is_done_again(tmp_path):
    write(tmp_path, row("a"), row("b"))
    shutil.copy(next(tmp_path.iterdir()), tmp_path / "copy.parquet")
    write(tmp_path, row("c"))
    write(tmp_path / "other", row("d"), row("d"), row("e"))
    assert pq.read_table(list(tmp_path.glob("*.parquet")))["id"].to_pylist() == ["c"]
    stored = store(tmp_path / "other").stored
    assert (stored.has("d", "first"), stored.has("e", "first")) == (False, True)


def test_columns_that_a_growing_input_gains_reach_every_reader_and_nothing_else_is_rewritten(tmp_path):
    def night(row_id, **cells):
        schema = result_schema(pa.string(), [pa.field(name, cell.type) for name, cell in cells.items()])
        opened = RowStore(Location.parse(str(tmp_path), "output"), schema, "input_digest")
        opened.open(lambda: None)
        opened.add([row(row_id) | cells])
        opened.flush()

    night("a", note=pa.nulls(1))
    night("b", note=pa.array(["torn"]), year=pa.array([1931]))
    before = {part: part.stat().st_ino for part in tmp_path.iterdir()}
    night("c", year=pa.array([32], pa.int8()))
    assert {part: part.stat().st_ino for part in before} == before
    table = pq.read_table(tmp_path).sort_by("id")
    assert table.select(["note", "year"]).to_pydict() == {"note": [None, "torn", None], "year": [None, 1931, 32]}
    assert table.schema.metadata[b"scorepipe.format_version"] == b"1"
    with pytest.raises(Refused, match="column of another type"):
        night("d", year=pa.array(["1933"]))
