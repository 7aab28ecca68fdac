"""A file that is read and written again, without restoring, shows the same and says the same."""

import io
import struct
import xml.etree.ElementTree as ET

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageDraw, ImageOps, PngImagePlugin

from pipeline.data.images.codec import decode, decode_pages
from pipeline.data.images.png import png_file
from pipeline.data.images.writer import PageWithProvenance, encode_copy
from pipeline.errors import BadRow
from tests.support import photograph

RANDOM = np.random.default_rng(0)
RGBA, DEEP = RANDOM.integers(256, size=(6, 9, 4), dtype="u1"), RANDOM.integers(65536, size=(6, 9, 4), dtype="u2")
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RECORD = 'Restored by <a> & "b"'
TAGS = ExifTags.Base


def copied(content, wanted="png"):
    return encode_copy((PageWithProvenance(page, RECORD) for page in decode_pages(content)), wanted)[:2]


def saved(pixels, kind, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def tiff(*pages, **options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for page in pages:
            page, own = page if isinstance(page, tuple) else (page, {})
            writer.write(page, metadata=None, **options, **own)
    return file.getvalue()


def opened(content):
    return Image.open(io.BytesIO(content))


def camera_exif(orientation):
    exif = Image.Exif()
    exif.update({TAGS.Orientation: orientation, TAGS.Artist: "A. Adams", TAGS.ImageDescription: "Half Dome"})
    exif[ExifTags.IFD.Exif] = {TAGS.DateTimeOriginal: "1927:04:17 14:30:00", TAGS.ISOSpeedRatings: 64}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N", ExifTags.GPS.GPSLatitude: (37.0, 44.0, 45.0)}
    return exif.tobytes()


@pytest.mark.parametrize("wanted", ["png", "tiff"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("samples", [RGBA, DEEP], ids=["8", "16"])
def test_every_sample_and_its_depth_are_kept(samples, channels, wanted):
    samples = np.ascontiguousarray(samples[..., :channels]).squeeze()
    kind, content = copied(imagecodecs.png_encode(samples), wanted)
    back = imagecodecs.png_decode(content) if kind == "png" else imagecodecs.tiff_decode(content)
    assert (kind, back.dtype) == (wanted, samples.dtype)
    np.testing.assert_array_equal(back, samples)


@pytest.mark.parametrize("wanted", ["png", "tiff", "jpeg"])
@pytest.mark.parametrize("source", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_profile_resolution_and_exif_are_kept_and_the_picture_is_turned_once(source, wanted, orientation):
    content = saved(RGBA[..., :3], source, exif=camera_exif(orientation), icc_profile=PROFILE, dpi=(300, 600))
    kind, copy = copied(content, wanted)
    image = opened(copy)
    exif = image.getexif()
    assert (kind, image.format.lower(), image.info["icc_profile"]) == (wanted, wanted, PROFILE)
    assert (exif[TAGS.Artist], exif[TAGS.ImageDescription], exif.get(TAGS.Orientation, 1)) == (
        "A. Adams",
        "Half Dome",
        1,
    )
    assert exif.get_ifd(ExifTags.IFD.Exif)[TAGS.DateTimeOriginal] == "1927:04:17 14:30:00"
    assert exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] == (37, 44, 45)
    if source != "WEBP":
        assert [float(each) for each in image.info["dpi"]] == pytest.approx(
            [300, 600][:: 1 if orientation == 1 else -1], 1e-4
        )
    shown, expected = (np.asarray(ImageOps.exif_transpose(each), int) for each in (image, opened(content)))
    assert np.abs(shown - expected).mean() <= (8 if wanted == "jpeg" else 0)
    assert [each.text for each in ET.fromstring(image.info["xmp"]).iterfind(".//{*}li")] == [RECORD]


@pytest.mark.parametrize("wanted", ["png", "tiff", "jpeg"])
@pytest.mark.parametrize("source", ["JPEG", "TIFF"])
def test_text_of_any_script_survives_turning_and_a_mistyped_tag(source, wanted):
    name, exif = "José, 東京".encode(), Image.Exif()
    stand_in = "x" * len(name)
    exif.update({TAGS.Orientation: 6, TAGS.Artist: stand_in, 287: 1.5})
    exif[ExifTags.IFD.Exif] = {TAGS.LensModel: stand_in}
    content = saved(RGBA[..., :3], source, exif=exif.tobytes()).replace(stand_in.encode(), name)
    # YPosition becomes an XResolution of text.
    content = content.replace(b"\x01\x1f\0\x05", b"\x01\x1a\0\x02")
    kept = opened(copied(content, wanted)[1]).getexif()
    texts = kept[TAGS.Artist], kept.get_ifd(ExifTags.IFD.Exif)[TAGS.LensModel]
    assert [each.encode("latin-1") for each in texts] == [name, name]


def test_maker_notes_keep_their_place_in_a_tiff_and_each_page_its_exif():
    exif, note = Image.Exif(), b"offsets from the header"
    exif[ExifTags.IFD.Exif] = {TAGS.MakerNote: note, TAGS.DateTimeOriginal: "1927:04:17 14:30:00"}
    (page,) = decode_pages(saved(RGBA[..., :3], "JPEG", exif=exif.tobytes()))
    content = encode_copy(iter([PageWithProvenance(page, RECORD)] * 2), "tiff")[1]
    assert content.index(note) == exif.tobytes().removeprefix(b"Exif\0\0").index(note)
    second = content.replace(b"1927", b"1928", 1)
    dates = [each.tags["ExifTag"].value["DateTimeOriginal"] for each in tifffile.TiffFile(io.BytesIO(second)).pages]
    assert [date[:4] for date in dates] == ["1928", "1927"]


@pytest.mark.parametrize(
    ("source", "own", "in_exif", "kept"),
    [("WEBP", None, 600, 600), ("JPEG", 72, 180, 180), ("JPEG", 600, 72, 600), ("JPEG", None, None, None)],
)
def test_a_resolution_is_taken_from_where_it_was_stated_and_never_made_up(source, own, in_exif, kept):
    exif = Image.Exif()
    exif.update({TAGS.Artist: "A"} | ({TAGS.XResolution: in_exif, TAGS.YResolution: in_exif} if in_exif else {}))
    content = saved(RGBA[..., :3], source, exif=exif.tobytes(), **({"dpi": (own, own)} if own else {}))
    assert opened(copied(content)[1]).info.get("dpi") == (kept and pytest.approx((kept, kept), 1e-4))


@pytest.mark.parametrize("wanted", ["png", "tiff", "jpeg"])
def test_a_jpegs_comment_is_kept(wanted):
    assert (
        "Box 12, Žižkov".encode() in copied(saved(RGBA[..., :3], "JPEG", comment="Box 12, Žižkov".encode()), wanted)[1]
    )


def test_every_frame_of_a_grey_gif_is_grey():
    content = saved(RGBA[..., 0], "GIF", save_all=True, append_images=[Image.fromarray(RGBA[..., 1])])
    assert [len(page.pixels) for page in decode_pages(content)] == [1, 1]


def test_xmp_keeps_its_words_loses_its_orientation_and_gains_each_restoration():
    xmp = (
        b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        b'<rdf:Description xmlns:tiff="http://ns.adobe.com/tiff/1.0/" tiff:Orientation="6" tiff:Artist="Lange"/>'
        b"</rdf:RDF></x:xmpmeta>"
    )
    twice = opened(copied(copied(saved(RGBA[..., :3], "JPEG", xmp=xmp))[1])[1])
    assert ImageOps.exif_transpose(twice).size == (6, 9)
    assert b"Lange" in twice.info["xmp"]
    assert [each.text for each in ET.fromstring(twice.info["xmp"]).iterfind(".//{*}li")] == [RECORD, RECORD]


def test_a_png_keeps_its_texts_and_gamma():
    info = PngImagePlugin.PngInfo()
    info.add_text("Title", "Žižkov")
    info.add(b"gAMA", struct.pack(">I", 55_000))
    kept = opened(copied(saved(RGBA, "PNG", pnginfo=info))[1]).info
    assert (kept["Title"], kept["gamma"], kept["Restored"]) == ("Žižkov", 0.55, RECORD)


@pytest.mark.parametrize("wanted", ["png", "tiff", "jpeg"])
def test_broken_exif_costs_no_pixels(wanted):
    content = saved(RGBA[..., :3], "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff" + bytes(20))
    assert decode(copied(content, wanted)[1]).shape == (3, 6, 9)


def test_pages_of_any_kind_stay_pages_and_thumbnails_go():
    pages = RGBA[..., :3], DEEP[:4, :, 0], np.float32(DEEP[..., 1] / 65535)
    kind, content = copied(tiff(pages[0], (RGBA[:2, :2, :3], {"subfiletype": 1}), *pages[1:]), "jpeg")
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        assert (kind, len(file.pages)) == ("tiff", 3)
        for page, expected in zip(file.pages, pages, strict=True):
            np.testing.assert_array_equal(page.asarray(), expected, strict=True)


@pytest.mark.parametrize("extra", ["assocalpha", "unspecified"])
def test_a_fourth_channel_that_is_not_plain_alpha_stays_what_it_is(extra):
    kind, content = copied(tiff(DEEP, photometric="rgb", extrasamples=[extra]))
    page = tifffile.TiffFile(io.BytesIO(content)).pages.first
    assert (kind, [each.name.lower() for each in page.extrasamples]) == ("tiff", [extra])
    np.testing.assert_array_equal(page.asarray(), DEEP)


def test_jpeg_gives_way_to_png_for_transparency():
    assert copied(saved(RGBA, "PNG"), "jpeg")[0] == "png"
    assert copied(saved(RGBA | np.uint8([0, 0, 0, 255]), "PNG"), "jpeg")[0] == "jpeg"


def test_an_enlarged_page_keeps_its_size_on_paper():
    (page,) = decode_pages(saved(RGBA, "PNG", dpi=(300, 300)))
    image = opened(encode_copy(iter([PageWithProvenance(page.showing(np.zeros((3, 12, 18))), RECORD)]), "png")[1])
    assert (image.size, image.mode, round(image.info["dpi"][0])) == ((18, 12), "RGBA", 600)


def test_a_tiff_whose_later_page_is_cut_off_fails():
    content = tiff(RGBA[..., 0], RGBA[..., 1])
    second = tifffile.TiffFile(io.BytesIO(content)).pages[1].offset
    for end in (second, len(content) - 3):
        with pytest.raises(BadRow, match="missing"):
            list(decode_pages(content[:end]))


def test_too_many_pixels_over_all_pages_are_refused_from_the_headers():
    file = io.BytesIO(tiff(*[RGBA[..., 0]] * 11))
    with tifffile.TiffFile(file) as written:
        for page in written.pages:
            page.tags["ImageWidth"].overwrite(10_000), page.tags["ImageLength"].overwrite(10_000)
    with pytest.raises(BadRow, match="11 pages have 1,100,000,000 pixels, past the limit"):
        next(decode_pages(file.getvalue()))


def test_heic_is_read_upright_and_says_so():
    picture, file = np.kron(RGBA[..., :1].repeat(3, 2), np.ones((16, 16, 1), "u1")), io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(picture)).save(file, quality=-1, exif=camera_exif(6))
    image = opened(copied(file.getvalue())[1])
    assert image.getexif()[TAGS.Artist] == "A. Adams"
    assert np.abs(np.asarray(ImageOps.exif_transpose(image), int) - np.rot90(picture, -1)).max() <= 2


def test_every_png_of_the_suite_comes_out_as_libpng_reads_it(real_data):
    paths = sorted(real_data.glob("awkward/pngsuite/*.png"))
    assert len(paths) == 161
    for path in paths:
        expected, got = (
            np.atleast_3d(imagecodecs.png_decode(each)) for each in (path.read_bytes(), copied(path.read_bytes())[1])
        )
        if got.shape[2] < expected.shape[2]:  # A palette of greys.
            got = got[..., [0, 0, 0, 1][: expected.shape[2]]]
        np.testing.assert_array_equal(got, expected, path.name, strict=True)


def test_every_other_real_file_keeps_its_pages_alpha_and_camera(real_data):
    paths = [path for path in sorted(real_data.glob("awkward/*/*")) if "pngsuite" not in path.parts]
    # Pillow cannot read these, or is given no plugin for them.
    unread = ("shapes_lzw_12bps.tif", "shapes_lzw_predictor3.tif", "RGB_10__128x128.heif", "arrow.heic")
    for path in (path for path in paths if path.stat().st_size < 300_000):
        content = copied(path.read_bytes())[1]
        assert np.abs(decode(content) - decode(path.read_bytes())).max() <= 0.51 / 255, path
        if path.name in unread:
            continue
        original, copy = Image.open(path), opened(content)
        assert getattr(copy, "n_frames", 1) == getattr(original, "n_frames", 1), path
        assert copy.getexif().get(TAGS.Model) == original.getexif().get(TAGS.Model), path
        if original.mode in ("RGB", "RGBA"):
            assert copy.info.get("icc_profile") == (original.info.get("icc_profile") or None), path
        if original.mode == "RGBA":
            np.testing.assert_array_equal(copy.getchannel("A"), original.getchannel("A"), path)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(1, 1), (700, 401), (5, 3, 2), (301, 333, 3), (2, 70_000, 4)])
def test_libpng_reads_back_every_sample_of_our_png(shape, dtype):
    samples = np.random.default_rng(0).integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)
    np.testing.assert_array_equal(imagecodecs.png_decode(png_file(samples, [(b"tEXt", b"a\0b")])), samples)


@pytest.mark.parametrize("kind", ["photograph", "grey as colour", "sepia", "document"])
def test_our_png_is_at_most_15_percent_larger_than_libpngs(kind):
    samples = photograph(400, 480)
    if kind == "grey as colour":
        samples = samples[..., :1].repeat(3, axis=2)
    if kind == "sepia":
        samples = (samples[..., :1] * (1, 0.85, 0.65)).round().astype(np.uint8)
    if kind == "document":
        ImageDraw.Draw(sheet := Image.new("RGB", (600, 600), "white")).text((9, 9), "Lazy dogs, 1923.\n" * 30, "black")
        samples = np.asarray(sheet)
    assert len(png_file(samples, [])) <= 1.15 * len(imagecodecs.png_encode(samples))
