"""The compact collections hold what Python's own would."""

import random

import pytest

from pipeline.data.storage import compact
from pipeline.data.storage.compact import BLOCK, NumberByName, Packed, sorted_on_disk


@pytest.mark.parametrize("length", [0, 1, BLOCK, 2 * BLOCK + 3])
def test_a_packed_list_is_like_a_list(length):
    items = [f"box/{each}\udce9.tif" for each in range(length)]
    packed = Packed(items)
    assert (len(packed), list(packed), list(packed[5::97])) == (length, items, items[5::97])
    assert [packed[each] for each in range(-length, length, 101)] == [
        items[each] for each in range(-length, length, 101)
    ]
    assert [each for shard in packed.shards() for each in shard] == items


@pytest.mark.parametrize("length", [0, 999, 1000, 3456])
def test_sorting_on_disk_is_sorting(length, monkeypatch):
    monkeypatch.setattr(compact, "SORTED_AT_ONCE", 1000)
    generator = random.Random(0)
    items = [(generator.randrange(500), each) for each in range(length)]
    assert list(sorted_on_disk(items, key=lambda each: each[0])) == sorted(items)


def test_every_name_has_its_number_and_no_other_name_has_one():
    numbers = {f"name {each}": (each - 900) * 256 ** (each % 6) for each in range(2000)}
    table = NumberByName(numbers.items())
    assert {name: table.get(name) for name in numbers} == numbers
    assert {table.get(f"other {each}") for each in range(2000)} == {None}
