import io
import sys

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from pydicom import Dataset, uid

from pipeline.data.datasets.sources import find_images, paths_are_ids, read_chunk
from pipeline.data.images import dicom as dicom_reader
from pipeline.data.images.npy import encode_npy
from pipeline.data.images.values import read_values
from pipeline.data.results.schemas import result_schema, tensor_cells, to_table
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow, Refused
from pipeline.units import UNIT, ValueRange
from tests.data.dicom_files import dicom

HU = ValueRange(-1000, 2000)
COUNTS = np.random.default_rng(0).integers(1, 4096, (5, 6, 8)).astype(np.uint16)
SLICE = COUNTS[0]
SIGNED = COUNTS.astype(np.int16) - 1024


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **{"photometric": "minisblack", **options})
    return file.getvalue()


def read_all(folder):
    source = find_images(Location.parse(str(folder), "input"))
    entries = [each for chunk in source.chunks for each in read_chunk(source.root, chunk, paths_are_ids(source))]
    return entries, source.notes


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encode_npy(SIGNED[0]), SIGNED[:1]),
        (encode_npy(np.asfortranarray(SIGNED / 7).astype(">f8")), SIGNED / 7),
        (encode_npy(SIGNED[0] + 1j * SIGNED[1]), SIGNED[:2]),
        (tiff(SIGNED[0]), SIGNED[:1]),
        (tiff(SLICE.astype(np.uint32) * 1000), COUNTS[:1].astype(np.uint32) * 1000),
        (tiff(SIGNED.astype(np.float32)), SIGNED),
        (tiff(SIGNED.astype(np.float32), imagej=True, metadata={"axes": "CYX"}), SIGNED),
        (tiff(COUNTS.transpose(1, 2, 0), planarconfig="contig"), COUNTS),
        (tiff((SIGNED[0] + 1j * SIGNED[1]).astype(np.complex64)), SIGNED[:2]),
        (dicom(SLICE, RescaleSlope=0.5, RescaleIntercept=-1024), COUNTS[:1] / 2 - 1024),
        (dicom(SIGNED[0], bare=True), SIGNED[:1]),
        (b"II*\0" + dicom(SIGNED[0])[4:], SIGNED[:1]),
        (dicom(SIGNED[0], uid.RLELossless), SIGNED[:1]),
        (dicom(SLICE, uid.JPEGLSLossless, imagecodecs.jpegls_encode(SLICE)), COUNTS[:1]),
        (dicom(SLICE, uid.JPEGLosslessSV1, imagecodecs.ljpeg_encode(SLICE)), COUNTS[:1]),
        (dicom(SIGNED[0], uid.JPEGLosslessSV1, imagecodecs.ljpeg_encode(SIGNED[0].view(np.uint16))), SIGNED[:1]),
        (dicom(SIGNED[0], uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode(SIGNED[0], codecformat="j2k")), SIGNED[:1]),
        (dicom(SLICE, Modality="DX", PhotometricInterpretation="MONOCHROME1", BitsStored=12), 4095 - COUNTS[:1]),
        (dicom(SIGNED[0], PhotometricInterpretation="MONOCHROME1"), SIGNED[:1]),
    ],
    ids=lambda each: "",
)
@pytest.mark.parametrize("units", [UNIT, HU], ids=str)
def test_data_that_is_no_picture_is_read_in_its_own_units(content, expected, units):
    found = read_values(content, units)
    assert found.white is None
    np.testing.assert_array_equal(found.array, expected)


@pytest.mark.parametrize("content", [imagecodecs.png_encode(SLICE), tiff(SLICE)], ids=["png", "tiff"])
def test_a_picture_is_intensities_until_a_range_asks_for_its_numbers(content):
    np.testing.assert_allclose(read_values(content).on_unit(UNIT), COUNTS[:1] / 65535, rtol=1e-6)
    counts = ValueRange(0, 4095)
    np.testing.assert_allclose(read_values(content, counts).on_unit(counts), COUNTS[:1] / 4095, rtol=1e-6)


@pytest.mark.parametrize(
    "padding", [{"PixelPaddingValue": -2000}, {"PixelPaddingValue": -3000, "PixelPaddingRangeLimit": -1500}]
)
def test_dicom_padding_becomes_the_background(padding):
    stored = SIGNED[0].copy()
    stored[0] = -2000
    found = read_values(dicom(stored, RescaleSlope=2, RescaleIntercept=1, **padding)).array[0]
    np.testing.assert_array_equal(found[1:], 2 * stored[1:] + 1)
    assert (found[0] == found[1:].min()).all()


def test_an_enhanced_dicom_slice_has_its_rescale_in_a_functional_group():
    rescale, group = Dataset(), Dataset()
    rescale.RescaleSlope, rescale.RescaleIntercept = 1, -1024
    group.PixelValueTransformationSequence = [rescale]
    np.testing.assert_array_equal(read_values(dicom(SLICE, SharedFunctionalGroupsSequence=[group])).array, SIGNED[:1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_npy(np.zeros((8, 8, 3))), "channels last"),
        (encode_npy(np.zeros((16, 16, 6))), "channels last"),
        (encode_npy(np.zeros(8)), "An image is"),
        (encode_npy(np.full((4, 4), np.nan)), "NaN"),
        (encode_npy(SLICE)[:-1], "cut short"),
        (encode_npy(np.array([["a"]])), "Save numbers"),
        (tiff(SIGNED, imagej=True, metadata={"axes": "ZYX"}), "Save each slice"),
        (dicom(COUNTS), "5 frames"),
        (dicom(SLICE)[:-20], "damaged or cut short"),
        (dicom(SLICE, uid.MPEG2MPML, b"ab"), "MPEG2.*Decompress it"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_would_be_misread_is_refused_with_its_cause(content, message):
    with pytest.raises(BadRow, match=message):
        read_values(content, HU)


def test_values_far_from_the_default_range_are_not_clipped_to_it():
    with pytest.raises(BadRow, match="with a range"):
        read_values(encode_npy(SIGNED)).on_unit(UNIT)


def test_dicom_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(BadRow, match=r"scorepipe\[dicom\]"):
        dicom_reader._pydicom.__wrapped__()


def test_dicom_is_found_without_an_extension_and_pictures_still_come_first(tmp_path):
    for name in ("IM0001", "1.2.840.113619.7", "DICOMDIR"):
        (tmp_path / name).write_bytes(dicom(SLICE))
    (tmp_path / "bare").write_bytes(dicom(SLICE, bare=True))
    (tmp_path / "notes").write_text("a head")
    assert [each.id for each in read_all(tmp_path)[0]] == ["1.2.840.113619.7", "IM0001", "bare"]
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(SLICE))
    entries, notes = read_all(tmp_path)
    assert [each.id for each in entries] == ["a.png"]
    assert "3 .npy or DICOM files are left out" in notes[0]


def test_a_stack_in_one_file_is_as_many_images(tmp_path):
    stack = np.arange(300 * 2 * 3 * 4, dtype=np.float32).reshape(300, 2, 3, 4)
    np.save(tmp_path / "all.npy", stack)
    entries, _ = read_all(tmp_path)
    np.testing.assert_array_equal([read_values(each.content).array for each in entries], stack)
    assert entries[-1].id == "all.npy#299"
    np.save(tmp_path / "all.npy", np.asfortranarray(stack))
    with pytest.raises(Refused, match="Fortran"):
        read_all(tmp_path)


IMAGES = SIGNED[:, None].astype(np.float32)
RESULTS = [{"id": index, "status": "ok", **tensor_cells("x", each)} for index, each in enumerate(IMAGES)]


@pytest.mark.parametrize(
    "table",
    [
        to_table([*RESULTS, {"id": 9, "status": "failed"}], result_schema(pa.int64())),
        pa.Table.from_pylist([tensor_cells("x", each) for each in SIGNED]),
        pa.table({"image": IMAGES.tolist()}),
        pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES)}),
    ],
    ids=["results", "flat", "nested", "tensor type"],
)
def test_arrays_are_read_from_parquet(table, tmp_path):
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    entries, notes = read_all(tmp_path)
    np.testing.assert_array_equal([read_values(each.content).array for each in entries], IMAGES)
    assert not notes
