import io

import numpy as np
import pytest
from PIL import Image

from pipeline.data.datasets.sources import find_images
from pipeline.data.storage.location import Location
from pipeline.training import holdout
from pipeline.training.dataset import TrainDataset
from pipeline.training.dataset_index import index_dataset
from tests.support import write_rows

pytestmark = pytest.mark.usefixtures("cluster")


def scan(file, values, mode="L", kind="PNG"):
    """Each image is known by its one grey level."""

    def encoded(value):
        content = io.BytesIO()
        Image.new("L", (4, 4), value).convert(mode).save(content, kind)
        return content.getvalue()

    write_rows(file, [{"image": encoded(value)} for value in values], row_group_size=16)
    return index_dataset(find_images(Location.parse(str(file), "input")), False, cores=1, by_pixels=True)


def fed(images):
    """What three epochs of training would see."""
    return set(TrainDataset(images, (1, 4, 4), False, 0).examples(np.arange(3 * len(images)))[0][:, 0, 0, 0])


def test_a_held_out_image_stays_out_as_the_set_grows_is_reordered_copied_and_saved_in_another_format(tmp_path):
    training, held = holdout.split(scan(tmp_path / "a.parquet", range(100)), 0.25)
    assert 15 <= len(held) <= 35
    assert fed(training) == set(range(100)) - fed(held)

    grown = scan(tmp_path / "b.parquet", [*range(199, -1, -1), *range(100)], "RGB", "TIFF")
    later_training, later_held = holdout.split(grown, 0.25)
    assert fed(later_training) & set(range(100)) == fed(training)
    assert len(holdout.to_compare(later_held)) == len(fed(later_held)) < len(later_held)
    assert fed(holdout.apart_from(grown, held)) == set(range(200)) - fed(held)
