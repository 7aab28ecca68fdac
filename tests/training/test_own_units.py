import imagecodecs
import numpy as np
import pytest
import tifffile

import pipeline
from pipeline.cli import main
from pipeline.data.datasets.sources import find_images
from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.training import dataset_index
from pipeline.training.augmentation import Augmentation
from pipeline.training.dataset import TrainDataset
from pipeline.units import UNIT, ValueRange
from tests.support import crop, png

RAMP = np.arange(16 * 24, dtype=np.uint16).reshape(16, 24) * 10


@pytest.fixture
def scan(tmp_path):
    """The first pass, with its readers called in this process."""

    def scanned(units=None, by_pixels=False):
        source = find_images(Location.parse(str(tmp_path), "input"))
        return dataset_index.index_dataset(source, False, 1, by_pixels=by_pixels, units=units)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset_index, "EventQueue", lambda: None)
        patch.setattr(dataset_index, "stream_values", lambda readers, *_: (each for one in readers for each in one()))
        yield scanned


def first_example(index, shape=(1, 16, 24)):
    return TrainDataset(index, shape, False, 0).examples(np.arange(1))[0][0]


def test_a_sixteen_bit_png_is_not_rounded_and_keeps_the_unit_range_unless_one_is_given(scan, tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RAMP))
    assert scan().units == UNIT
    assert "range=[0,3830]" in scan().survey.notes(UNIT)[0]
    np.testing.assert_allclose(first_example(scan())[0], RAMP / 65535, rtol=1e-6)
    np.testing.assert_allclose(first_example(scan(ValueRange(0, 2000)))[0], RAMP.clip(0, 2000) / 2000, rtol=1e-6)


def test_eight_bit_pictures_stay_bytes_and_a_stray_array_among_them_fails_as_before(scan, tmp_path):
    for index in range(2):
        (tmp_path / f"{index}.png").write_bytes(png(crop(index)))
    tifffile.imwrite(tmp_path / "odd.tif", RAMP.astype(np.int16))
    assert scan().units == UNIT
    assert [name for name, _ in scan().failures] == ["odd.tif"]
    assert first_example(scan(), (3, 16, 16)).dtype == np.uint8


@pytest.mark.parametrize(
    ("values", "expected"),
    [(RAMP - 1000.0, (-1000, 2830)), (RAMP / 4000, (0, 1)), (RAMP / 1e9, (0, 3.83e-6)), (RAMP - 5j, (-3830, 3830))],
)
def test_the_range_of_arrays_is_measured(values, expected, scan, tmp_path):
    np.save(tmp_path / "a.npy", values)
    assert scan().units == pytest.approx(expected)


def test_a_measured_range_covers_the_pictures_among_signed_tiffs_by_their_numbers(scan, tmp_path):
    for name, values in (("a", -RAMP.astype(np.int16)), ("b", RAMP.astype(np.int16)), ("c", 2 * RAMP)):
        tifffile.imwrite(tmp_path / f"{name}.tif", values)
    assert scan().units == (-3830, 7660)


def test_images_that_differ_by_less_than_a_level_are_held_out_apart(scan, tmp_path):
    for index in range(3):
        (tmp_path / f"{index}.png").write_bytes(imagecodecs.png_encode(RAMP // 100 + index))
    assert len(set(scan(ValueRange(0, 50), by_pixels=True).keys())) == 3


def test_a_range_that_misses_the_data_and_mixed_channels_are_refused(scan, tmp_path):
    np.save(tmp_path / "a.npy", RAMP)
    np.save(tmp_path / "b.npy", np.stack([RAMP, RAMP]))
    index = scan(ValueRange(-900, -100))
    with pytest.raises(Refused, match="run from 0 to 3830"):
        index.survey.check(index.units)
    with pytest.raises(Refused, match=r"b.npy holds an image of the shape \[2, 16, 24\]"):
        index.check_channels(1)


def test_a_stack_without_an_axis_of_channels_is_pointed_out(scan, tmp_path):
    np.save(tmp_path / "all.npy", np.stack([RAMP.T] * 6))
    assert "with the shape [6, 1, 24, 16]" in scan().notes()[0]
    np.save(tmp_path / "all.npy", np.stack([RAMP.T] * 6)[:, None])
    assert not scan().notes()


def test_oblong_patches_are_cut_and_flipped_whole(scan, tmp_path):
    np.save(tmp_path / "a.npy", RAMP)
    dataset = TrainDataset(scan(), (1, 4, 6), True, 0, augmentation=Augmentation(flips="all"))
    patches = dataset.examples(np.arange(40))[0][:, 0] * 3830
    steps = {(round(each[1, 0] - each[0, 0]), round(each[0, 1] - each[0, 0])) for each in patches}
    assert steps == {(240, 10), (240, -10), (-240, 10), (-240, -10)}


@pytest.mark.parametrize("given", ["range=[5,1]", "range=5", "range=-1,2", "size=[16,0]", "size=[1,2,3]", "size=5000"])
def test_a_wrong_range_or_size_is_refused_with_an_example(given, capsys):
    assert main(["train", "input=images", "name=a", given]) == 2
    assert "such as [" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_complex_oblong_arrays_train_a_prior_that_records_their_range_and_statistics(tmp_path):
    values = np.stack([crop(index, 8, 12, 1) - 1j * crop(index + 9, 8, 12, 1) for index in range(6)]) * 1e-4
    np.save(tmp_path / "all.npy", values)
    keys = {"name": "coils", "network": {"preset": "tiny"}, "steps": 4, "batch_size": 4, "workers": 1}
    config = pipeline.TrainConfig(input=tmp_path, validation=0.2, **keys)
    card = pipeline.load_prior(pipeline.train(config).model).card
    largest = max(values.real.max(), -values.imag.min())
    assert (card.channels, card.size) == (2, (8, 12))
    assert card.range == pytest.approx((-largest, largest))
    assert card.data.std == pytest.approx(np.std([values.real, values.imag]) / largest, rel=0.2)
    assert pipeline.train(config).resumed_from == 4
