"""Originals that bend their format's rules are read rightly, and what their copies lack is named."""

import io
import struct

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, PngImagePlugin

from pipeline.data.images.codec import decode, decode_pages
from tests.data.copying import RGB, array, copy_of, exif_with, opened, packet, said, saved, segment, tiff, xmp_of
from tests.data.test_captions import iim, with_iptc

TAGS = ExifTags.Base


def test_a_jpeg_whose_exif_fills_its_segment_stays_a_jpeg():
    exif = exif_with({TAGS.Make: "Nikon"}).ljust(65_533, b"\0")
    copy = copy_of(saved(RGB, "JPEG", exif=exif), "jpeg")
    assert (copy.format, opened(copy.content).info["exif"]) == ("jpeg", exif)


@pytest.mark.parametrize(
    ("marker", "data", "left_out"),
    [
        (0xE1, b"FLIR\0\1\0\0temperatures", ("private tags or boxes",)),
        (0xEC, b"Ducky\0\2\0\x08\0\0\0\2\0h\0i\0\0", ("private tags or boxes",)),
        (0xE0, b"JFXX\0\x13\1\1rgb", ("a thumbnail or preview",)),
        (0xED, b"Photoshop 3.0\08BIM\x04\x0c\0\0\0\0\0\2ab", ("a thumbnail or preview",)),
        (0xE4, bytes(40), ()),
    ],
)
def test_a_jpegs_other_segments_are_named_unless_they_are_padding(marker, data, left_out):
    assert copy_of(saved(RGB, "JPEG", extra=segment(marker, data))).left_out == left_out


@pytest.mark.parametrize("name", ["exif", "APP1"])
def test_exif_in_a_pngs_text_is_kept_to_the_letter_and_turns_the_picture(name):
    exif, info = exif_with({TAGS.Artist: "Jürgen".encode(), TAGS.Orientation: 6}), PngImagePlugin.PngInfo()
    info.add_text(f"Raw profile type {name}", f"\n{name}\n{len(exif):8}\n{exif.hex()}\n", zip=True)
    content = saved(RGB, "PNG", pnginfo=info)
    copy = opened(copy_of(content).content)
    np.testing.assert_array_equal(copy, np.rot90(RGB, -1))
    assert decode(content).shape == (3, 40, 24)
    assert "Jürgen".encode() in copy.info["exif"]


def test_a_thumbnail_that_does_not_say_so_yields_to_its_larger_subifd():
    content = tiff((RGB[::4, ::4], {"subifds": 1}), (RGB, {}))
    copy = copy_of(content)
    np.testing.assert_array_equal(opened(copy.content), RGB)
    assert (decode(content).shape, copy.left_out) == ((3, 24, 40), ("a thumbnail or preview",))


def test_no_page_is_lost_where_all_call_themselves_reduced():
    pages = decode_pages(tiff(*((each, {"subfiletype": 3}) for each in (RGB[::4, ::4], RGB, ~RGB))))
    np.testing.assert_array_equal([page.samples(8) for page in pages], [RGB, ~RGB])


def test_a_tiff_copy_keeps_the_rating_and_names_the_exif_that_it_has_no_tag_for():
    exif = exif_with({TAGS.RatingPercent: 75, TAGS.ProcessingSoftware: "digiKam", TAGS.PrintImageMatching: b"PrintIM"})
    copy = copy_of(saved(RGB, "JPEG", exif=exif), "tiff")
    tags = tifffile.TiffFile(io.BytesIO(copy.content)).pages.first.tags
    assert (tags.valueof(TAGS.RatingPercent), tags.valueof(TAGS.ProcessingSoftware)) == (75, "digiKam")
    assert copy.left_out == ("private tags or boxes",)


def test_a_tiffs_transfer_function_is_named():
    curve = struct.pack("<256H", *range(0, 65536, 257))
    content = tiff((RGB[..., 0], {"extratags": [(TAGS.TransferFunction, "H", 256, curve)]}))
    assert copy_of(content).left_out == ("a colour profile",)


def test_keywords_that_only_iptc_has_join_those_of_xmp():
    long = "harbour " * 9 + "wall"
    datasets = iim(((2, 25), b"boats"), ((2, 25), b"boat"), ((2, 25), long.encode()[:64]))
    copy = copy_of(with_iptc("JPEG", datasets, packet(array("dc:subject", "Bag", "boats", long))))
    assert said(xmp_of(copy.content), "subject") == ["boats", long, "boat"]


def test_iptc_that_was_cut_within_a_letter_keeps_the_others():
    copy = copy_of(with_iptc("JPEG", iim(((2, 5), "Омский порт".encode()[:-1]))))
    assert said(xmp_of(copy.content), "title") == ["Омский пор"]


def test_one_stray_byte_in_xmp_does_not_garble_the_rest():
    xmp = packet(array("dc:title", "Alt", "Омск") + array("dc:rights", "Alt", "@ Town")).replace(b"@", b"\xa9")
    root = xmp_of(copy_of(saved(RGB, "JPEG", xmp=xmp)).content)
    assert (said(root, "title"), said(root, "rights")) == (["Омск"], ["© Town"])


def test_a_png_with_megabytes_of_compressed_xmp_is_read():
    caption, info = "harbour " * 300_000 + "wall", PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", packet(array("dc:description", "Alt", caption)).decode(), zip=True)
    assert said(xmp_of(copy_of(saved(RGB, "PNG", pnginfo=info)).content), "description") == [caption]


@pytest.mark.parametrize("kind", ["png", "tiff", "jpeg"])
def test_a_tiffs_date_and_place_reach_its_copy(kind):
    tags = {
        ExifTags.IFD.Exif: {TAGS.DateTimeOriginal: "1962:04:17 14:30:00"},
        ExifTags.IFD.GPSInfo: {2: (1.0, 2.0, 3.0)},
    }
    exif = opened(copy_of(saved(RGB, "TIFF", tiffinfo=tags), kind).content).getexif()
    assert {pointer: exif.get_ifd(pointer) for pointer in tags} == tags
