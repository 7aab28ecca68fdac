import numpy as np
import pytest

from pipeline.data.results.manifest import read_json, write_json
from pipeline.data.storage.location import Location
from pipeline.training import order
from pipeline.training.checkpoints import Checkpoints
from pipeline.training.order import ExampleOrder


@pytest.fixture(autouse=True)
def _small_sections(monkeypatch):
    monkeypatch.setattr(order, "SECTION_EXAMPLES", 500)
    monkeypatch.setattr(order, "LEAST_SECTION_CHUNKS", 20)


def pieces_of(rows, count=6000):
    """Each image's piece, with gaps where images were held out."""
    return np.flatnonzero(np.random.default_rng(0).random(count) < 0.9) // rows, -(-count // rows)


@pytest.mark.parametrize(("rows", "repeats"), [(1, 1), (10, 1), (1, 3), (3000, 1)])
def test_each_epoch_has_every_example_once_in_a_new_order_however_it_is_looked_up(rows, repeats):
    chunk, chunks = pieces_of(rows)
    examples, epoch = ExampleOrder(chunk, chunks, repeats, 100, 0, sectioned=True), len(chunk) * repeats
    images, corners = examples.at(np.arange(2 * epoch))
    for part in images.reshape(2, -1):
        assert np.bincount(part).tolist() == [repeats] * len(chunk)
    assert np.mean(images[:epoch] == images[epoch:]) < 0.01
    some = np.random.default_rng(1).integers(2 * epoch, size=50)
    np.testing.assert_equal(examples.at(some), (images[some], corners[some]))


@pytest.mark.parametrize("rows", [1, 10])
def test_a_block_draws_on_the_whole_dataset_but_reads_few_row_groups(rows):
    chunk, chunks = pieces_of(rows)
    images, _ = ExampleOrder(chunk, chunks, 1, 200, 0, sectioned=True).at(np.arange(1000, 1200))
    assert set(images * 3 // len(chunk)) == {0, 1, 2}
    assert len(set(chunk[images])) <= 200 / rows * 2


def test_a_lookup_shuffles_as_few_examples_in_a_large_dataset_as_in_a_small_one(monkeypatch):
    shuffled, sizes = ExampleOrder._shuffled, []
    monkeypatch.setattr(ExampleOrder, "_shuffled", lambda *at: sizes.append(len((found := shuffled(*at))[0])) or found)
    for count in (10**3, 10**6):
        ExampleOrder(np.arange(count), count, 1, 100, 0, sectioned=True).at(np.arange(100) + count // 2 + 7)
    assert sizes == [500, 500]


@pytest.mark.parametrize(
    ("rows", "repeats", "expected"),
    [
        (1, 1, ([3609, 5131, 4127, 3105, 583, 4064, 596, 4306], 8.215191447)),
        (10, 3, ([4480, 1540, 3885, 3826, 4872, 2724, 2542, 492], 7.702067086)),
    ],
)
def test_without_sections_the_order_is_that_of_format_1(rows, repeats, expected):
    chunk, chunks = pieces_of(rows)
    images, corners = ExampleOrder(chunk, chunks, repeats, 100, 7, sectioned=False).at(np.arange(0, 40_000, 5000))
    assert (images.tolist(), round(float(corners.sum()), 9)) == expected


def test_a_run_that_has_checkpoints_of_format_1_keeps_its_order_and_any_other_has_sections(tmp_path):
    old, new = (Checkpoints(Location.parse(str(tmp_path / name), "checkpoints")) for name in ("old", "new"))
    write_json(old.folder / "run.json", {"settings": {}, "mlflow_run": "a"})
    new.record_run({}, "a")
    for run in (old, new):
        run.save(1, {})
        run.record_run({}, "b")
    assert (old.is_sectioned(), new.is_sectioned()) == (False, True)
    assert read_json(old.folder / "run.json")["mlflow_run"] == "b"
