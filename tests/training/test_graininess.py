"""`train` warns of grain in what it is about to learn."""

import pytest
from PIL import Image

from pipeline.data.datasets.sources import find_images
from pipeline.data.storage.location import Location
from pipeline.training.dataset import TrainDataset
from pipeline.training.dataset_index import index_dataset
from pipeline.training.graininess import grain_warning
from tests.support import photograph, with_noise


@pytest.mark.usefixtures("cluster")
def test_grain_is_warned_of_unless_shrinking_removes_it(tmp_path):
    for seed in range(4):
        Image.fromarray(with_noise(photograph(384, 384), 8 * (seed > 0), seed)).save(tmp_path / f"{seed}.png")
    index = index_dataset(find_images(Location.parse(str(tmp_path), "input")), False, cores=1)

    def warning(images, size, patches):
        return grain_warning(TrainDataset(images, (3, size, size), patches, seed=0))

    assert "typically of 8 levels in 255. A prior will learn that grain as detail" in warning(index, 32, True)
    assert warning(index, 96, False) is None
    assert warning(index.where(index.chunk == 0), 32, True) is None
