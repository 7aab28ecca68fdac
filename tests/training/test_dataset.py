import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

from pipeline.data.datasets.sources import find_images
from pipeline.data.storage.location import Location
from pipeline.errors import Refused, Stopped
from pipeline.training.dataset import TrainDataset, unpack_batches
from pipeline.training.dataset_index import index_dataset
from tests.support import png

pytestmark = pytest.mark.usefixtures("cluster")


def flat(value):
    """An image that is known by its one grey level."""
    return png(np.full((1, 4, 4), value / 255))


def scan(folder, conditional=False):
    return index_dataset(find_images(Location.parse(str(folder), "input")), conditional, cores=1)


@pytest.fixture(scope="module")
def feed(cluster, tmp_path_factory):
    """Stored class by class, in Hugging Face's layout."""
    file = tmp_path_factory.mktemp("sorted") / "train.parquet"
    features = {"info": {"features": {"label": {"names": ["zebra", "ant"], "_type": "ClassLabel"}}}}
    rows = [{"image": {"bytes": flat(value), "path": None}, "label": value // 50} for value in range(100)]
    table = pa.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(features)})
    pq.write_table(table, file, row_group_size=7)
    return TrainDataset(scan(file, conditional=True), (1, 4, 4), patches=False, seed=0)


def test_a_reader_maps_the_index_from_the_object_store_and_copies_none_of_it(feed):
    index = ray.get(feed._shared()).index
    assert not any(getattr(index, name).flags.writeable for name in ("chunk", "row", "checksum", "label", "shapes"))


def test_each_epoch_has_every_image_once_with_its_class_in_a_new_mixed_order(feed):
    images, labels = feed.examples(np.arange(200))
    first, second = images[:, 0, 0, 0].reshape(2, 100)
    assert sorted(first) == sorted(second) == list(range(100))
    assert list(first) != list(second)
    assert feed.index.classes == ("zebra", "ant")
    np.testing.assert_array_equal(labels, images[:, 0, 0, 0] // 50)
    assert 5 < labels[:25].sum() < 20


def test_a_step_has_the_same_images_on_any_number_of_workers_and_from_any_start(feed):
    blocks = feed.blocks(range(14, 18), batch_size=7, ranks=3, readers=1).iter_batches(
        batch_size=None, batch_format="pyarrow"
    )
    batches = sorted(
        (batch for block in blocks for batch in unpack_batches(block, feed.shape)), key=lambda each: each[:2]
    )
    assert [len(batch.images) for batch in batches[:3]] == [2, 2, 3]
    np.testing.assert_array_equal(
        np.concatenate([batch.images for batch in batches]), feed.examples(np.arange(91, 119))[0]
    )


def test_patches_are_cut_from_everywhere_at_the_images_own_scale(tmp_path):
    image = np.arange(256).reshape(1, 16, 16)
    (tmp_path / "a.png").write_bytes(png(image / 255))
    patches, _ = TrainDataset(scan(tmp_path), (3, 4, 4), patches=True, seed=0).examples(np.arange(2000))
    np.testing.assert_array_equal(patches - patches[:, :1, :1, :1], np.broadcast_to(image[:, :4, :4], patches.shape))
    assert set(patches[:, 0, 0, 0]) == set(image[0, :13, :13].ravel())


def test_folders_are_classes_and_the_digest_follows_the_content(tmp_path):
    for name, value in {"dog/a.png": 1, "cat/a.png": 2, "loose.png": 3}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(flat(value))
    found = scan(tmp_path, conditional=True)
    assert (found.classes, list(found.label)) == (("cat", "dog"), [0, 1, 2])
    (tmp_path / "dog/a.png").write_bytes(flat(9))
    assert scan(tmp_path, conditional=True).digest != found.digest
    with pytest.raises(Refused, match="number of classes"):
        scan(tmp_path / "dog", conditional=True)
    with pytest.raises(Stopped, match=r"dog/a\.png changed"):
        TrainDataset(found, (1, 4, 4), patches=False, seed=0).examples(np.arange(3))


def test_a_small_dataset_that_is_kept_decoded_gives_the_same_examples(feed):
    kept = feed.kept_if_small(examples=1000, cores=1)
    assert kept.decoded is not None
    np.testing.assert_equal(kept.examples(np.arange(50, 250)), feed.examples(np.arange(50, 250)))
    assert feed.kept_if_small(examples=150, cores=1) is feed


def test_files_that_number_their_classes_differently_are_read_by_name(tmp_path):
    for file, names in {"a": ["cat", "dog"], "b": ["bird", "cat"]}.items():
        metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
        table = pa.table({"image": [flat(1), flat(2)], "label": [0, 1]}, metadata=metadata)
        pq.write_table(table, tmp_path / f"{file}.parquet")
    found = scan(tmp_path, conditional=True)
    assert [found.classes[label] for label in found.label] == ["cat", "dog", "bird", "cat"]


@pytest.mark.parametrize(
    ("rows", "by_class", "noted"), [(10, False, ""), (10_000, False, "read about 29 times"), (100, True, "8 classes")]
)
def test_a_layout_that_reads_slowly_or_mixes_badly_is_noted(feed, rows, by_class, noted):
    index = np.arange(10_000)
    stored = replace(
        feed.index,
        chunk=index // rows,
        row=index % rows,
        label=index // 100 if by_class else index % 100,
        classes=tuple(map(str, range(100))),
    )
    notes = TrainDataset(stored, (3, 256, 256), patches=False, seed=0).notes()
    assert [noted in note for note in notes] == [True] * bool(noted)
