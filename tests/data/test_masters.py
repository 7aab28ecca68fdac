"""The kinds of file that scanners, cameras and archives write are read rightly, and copied without a silent loss."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from pipeline.data.images.codec import decode, decode_pages, pixel_count
from pipeline.data.images.writer import PageWithProvenance, encode_copy, format_of
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow
from tests.data.copying import (
    DEEP,
    RECORD,
    RGB,
    RGBA,
    array,
    box,
    copy_of,
    exif_with,
    opened,
    packet,
    said,
    saved,
    tiff,
    xmp_of,
)

ADOBE_RGB = imagecodecs.cms_profile("adobergb")
TITLE = packet(array("dc:title", "Alt", "Plate 12"))
THUMBNAIL = RGB[::4, ::4]
DNG = (50706, "B", 4, (1, 4, 0, 0))


def pixels_of(content):
    return next(decode_pages(content)).pixels.transpose(1, 2, 0)


def as_srgb(content):
    image = opened(content)
    profiles = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
    return np.asarray(ImageCms.profileToProfile(image, *profiles, outputMode="RGB"), int)


def counted(content, folder):
    (folder / "file").write_bytes(content)
    return pixel_count(Location.parse(str(folder / "file"), "input"))


@pytest.mark.parametrize("samples", [RGB, DEEP[..., :3].copy()], ids=["8", "16"])
@pytest.mark.parametrize("grid", [b"resd", b"resc"])
def test_a_jp2_keeps_its_numbers_profile_resolution_and_title(samples, grid):
    header = box(b"ihdr", struct.pack(">IIHBBBB", 24, 40, 3, 8 * samples.itemsize - 1, 7, 0, 0))
    header += box(b"colr", b"\2\0\0" + ADOBE_RGB) + box(
        b"res ", box(grid, struct.pack(">4H2b", 11811, 1, 23622, 1, 0, 0))
    )
    master = box(b"jP  ", b"\r\n\x87\n") + box(b"ftyp", b"jp2 \0\0\0\0jp2 ") + box(b"jp2h", header)
    master += box(b"jp2c", imagecodecs.jpeg2k_encode(samples, 0, codecformat="j2k"))
    master += box(b"uuid", bytes.fromhex("be7acfcb97a942e89c71999491e3afac") + TITLE)
    for content in (master, copy_of(master, "jp2").content):
        copy = copy_of(content)
        np.testing.assert_array_equal(imagecodecs.png_decode(copy.content), samples)
        info = opened(copy.content).info
        assert (info["icc_profile"], info["dpi"]) == (ADOBE_RGB, pytest.approx((600, 300), 1e-4))
        assert (said(xmp_of(copy.content), "title"), copy.left_out) == (["Plate 12"], ())


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize(("wanted", "samples"), [("jp2", RGBA), ("jp2", DEEP), ("jxl", RGBA)], ids=["8", "16", "jxl"])
def test_jp2_and_jxl_are_lossless(wanted, samples, channels):
    samples = samples[..., :channels].squeeze().copy()
    copy = copy_of(imagecodecs.png_encode(samples), wanted)
    assert (copy.format, format_of(copy.content)) == (wanted, wanted)
    other = imagecodecs.jpegxl_decode if wanted == "jxl" else imagecodecs.jpeg2k_decode
    np.testing.assert_array_equal(other(copy.content), samples, strict=True)
    np.testing.assert_array_equal(imagecodecs.png_decode(copy_of(copy.content).content), samples, strict=True)


def test_pillow_reads_a_jp2s_alpha_and_resolution():
    image = opened(copy_of(saved(RGBA, "TIFF", dpi=(4000, 72.5)), "jp2").content)
    np.testing.assert_array_equal(image, RGBA)
    assert image.info["dpi"] == pytest.approx((4000, 72.5))


def test_a_jp2_of_few_bits_reaches_white():
    content = imagecodecs.jpeg2k_encode(RGB[..., 0] >> 4, 0, bitspersample=4)
    np.testing.assert_array_equal(pixels_of(content)[..., 0], (RGB[..., 0] >> 4) * 17)


@pytest.mark.parametrize(("kind", "samples"), [("webp", RGBA), ("bmp", RGB), ("bmp", RGB[..., 0])])
def test_webp_and_bmp_are_lossless(kind, samples):
    original = saved(samples, kind, lossless=True, exact=True)
    copy = copy_of(original, format_of(original))
    assert (opened(copy.content).format.lower(), bool(copy.left_out)) == (kind, kind == "bmp")
    np.testing.assert_array_equal(opened(copy.content), samples)


@pytest.mark.parametrize(
    ("content", "wanted", "written"),
    [
        (tiff((DEEP[..., :3], {})), "webp", "png"),
        (tiff((DEEP[..., :3], {})), "jxl", "png"),
        (saved(RGB, "PNG", icc_profile=ADOBE_RGB), "jxl", "png"),
        (saved(RGB, "PNG", icc_profile=ADOBE_RGB.replace(b"rTRC", b"A2B0")), "jp2", "png"),
        (saved(RGB, "JPEG", xmp=TITLE), "bmp", "png"),
        (tiff((np.float32(RGB / 255), {"photometric": "rgb"})), "jp2", "tiff"),
        (tiff((RGB, {}), (RGB, {})), "jp2", "tiff"),
    ],
    ids=range(7),
)
def test_a_format_gives_way_to_one_that_holds_everything(content, wanted, written):
    copy = copy_of(content, wanted)
    assert (copy.format, format_of(copy.content), copy.left_out) == (written, written, ())


@pytest.mark.parametrize(("compression", "code"), [("deflate", 8), ("lzw", 5), ("zstd", 50000), ("none", 1)])
@pytest.mark.parametrize("samples", [RGB, DEEP[..., 0], np.float32(RGB[..., 0] / 255)], ids=["8", "16", "32"])
def test_a_tiff_has_the_chosen_compression(compression, code, samples):
    content = copy_of(tiff((samples, {})), "tiff", None, compression).content
    assert opened(content).tag_v2[259] == code
    np.testing.assert_array_equal(imagecodecs.tiff_decode(content), samples, strict=True)


def hdr(kind, primaries, transfer, level):
    grey = np.full((16, 16, 3), round(level * 1023), "u2")
    if kind == "avif":
        return imagecodecs.avif_encode(grey, 100, bitspersample=10, primaries=primaries, transfer=transfer)
    file = io.BytesIO()
    numbers = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    pillow_heif.from_bytes("RGB;16", (16, 16), (grey << 6).tobytes()).save(file, quality=-1, **numbers)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["avif", "heic"])
# ITU-R BT.2408 puts an 18% grey card at 38% of the signal in both PQ and HLG, and at 26 cd/m² under a white of 203.
@pytest.mark.parametrize(("primaries", "transfer", "shown"), [(9, 16, 100), (9, 18, 100), (12, 13, 97), (1, 8, 166)])
def test_cicp_numbers_become_a_chunk_and_a_profile(kind, primaries, transfer, shown):
    original = hdr(kind, primaries, transfer, 0.38)
    assert b"cICP" + bytes([primaries, transfer, 0, 1]) in copy_of(original).content
    for content in (original, copy_of(original).content):
        copy = copy_of(content, "tiff")
        assert np.abs(as_srgb(copy.content) - shown).max() <= 3
        assert b"cicp\0\0\0\0" + bytes([primaries, transfer]) in opened(copy.content).info["icc_profile"]
        assert copy.left_out == ()


def test_srgb_needs_no_tag_and_an_unknown_colour_space_is_named():
    assert b"cICP" not in copy_of(hdr("avif", 1, 13, 0.5)).content
    assert copy_of(hdr("avif", 10, 17, 0.5), "tiff").left_out == ("a colour profile",)


def with_masks_marked(content):
    """tifffile calls no grey page a mask, so those are written as pages of a document."""
    file = io.BytesIO(content)
    with tifffile.TiffFile(file) as written:
        for page in (page for page in written.pages if page.subfiletype == 2):
            page.tags["NewSubfileType"].overwrite(4)
    return file.getvalue()


@pytest.mark.parametrize("wanted", ["png", "jpeg", "tiff"])
def test_infrared_follows_its_picture_into_the_copy(wanted):
    scan = [
        (DEEP[..., :3], {"extratags": [(274, "H", 1, 6)]}),
        (THUMBNAIL, {"subfiletype": 1}),
        (DEEP[..., 3], {"subfiletype": 2}),
    ]
    original = with_masks_marked(tiff(*scan * 2))
    copy = copy_of(original, wanted)
    assert (copy.format, copy.left_out) == ("tiff", ("a thumbnail or preview",))
    pages = tifffile.TiffFile(io.BytesIO(copy.content)).pages
    assert [page.subfiletype for page in pages] == [0, 4, 0, 4]
    np.testing.assert_array_equal(pages[3].asarray(), np.rot90(DEEP[..., 3], -1))
    page = next(decode_pages(original))
    larger = encode_copy(iter([PageWithProvenance(page.showing(np.zeros((3, 80, 48))), RECORD)]), wanted)
    assert [page.shape[:2] for page in tifffile.TiffFile(io.BytesIO(larger.content)).pages] == [(80, 48)] * 2


def test_a_tiffs_transparency_mask_becomes_alpha():
    mask = RGB[..., 0] > 99
    copy = copy_of(tiff((RGB, {}), (mask, {"subfiletype": 4, "photometric": "mask"})))
    np.testing.assert_array_equal(opened(copy.content), np.dstack([RGB, 255 * mask]))


@pytest.mark.parametrize("layout", [{}, {"subifds": 1}], ids=["next", "below"])
def test_the_picture_behind_a_thumbnail_is_read_with_the_thumbnails_tags(layout, tmp_path):
    tags = [(274, "H", 1, 3), (315, "s", 0, "Lange"), (700, "B", len(TITLE), TITLE)]
    content = tiff((THUMBNAIL, {"subfiletype": 1, "extratags": tags, **layout}), (RGB, {}))
    copy = copy_of(content).content
    np.testing.assert_array_equal(opened(copy), RGB[::-1, ::-1])
    np.testing.assert_array_equal(decode(content), decode(copy))
    assert (opened(copy).getexif()[315], said(xmp_of(copy), "title")) == ("Lange", ["Plate 12"])
    assert counted(content, tmp_path) == 24 * 40
    with pytest.raises(BadRow, match="cut short"):
        decode(content[: content.index(THUMBNAIL.tobytes()) + THUMBNAIL.size])


def test_a_linear_dng_runs_from_black_to_white_within_its_crop_and_is_balanced():
    to_camera = np.diag([0.5, 1, 0.8]) @ [
        [3.2406, -1.5372, -0.4986],
        [-0.9689, 1.8758, 0.0415],
        [0.0557, -0.204, 1.057],
    ]
    linear = np.where(RGB < 11, RGB / 255 / 12.92, ((RGB / 255 + 0.055) / 1.055) ** 2.4)
    stored = np.pad(np.rint(100 + 60_000 * linear * [0.5, 1, 0.8]).astype("u2"), [(2, 2), (3, 3), (0, 0)])
    matrix = [part for value in to_camera.ravel() for part in (round(value * 10_000), 10_000)]
    first = [DNG, (50721, "2i", 9, matrix), (50728, "2I", 3, (5, 10, 10, 10, 8, 10))]
    own = [
        (50714, "H", 3, [100] * 3),
        (50717, "H", 3, [60_100] * 3),
        (50719, "H", 2, (3, 2)),
        (50720, "H", 2, (40, 24)),
    ]
    content = tiff(
        (THUMBNAIL, {"subfiletype": 1, "subifds": 1, "extratags": first}),
        (stored, {"photometric": 34892, "planarconfig": "contig", "extratags": own}),
    )
    copy = copy_of(content, "tiff")
    page = tifffile.TiffFile(io.BytesIO(copy.content)).pages.first
    np.testing.assert_allclose(page.asarray() / 65535, linear, atol=1e-4)
    shown = imagecodecs.cms_transform(
        page.asarray(), page.iccprofile, imagecodecs.cms_profile("srgb"), colorspace="rgb"
    )
    assert np.abs(shown / 257 - RGB).mean() < 1
    assert (format_of(content), copy.left_out) == (None, ("a DNG's raw settings", "a thumbnail or preview"))


@pytest.mark.parametrize("tags", [[DNG], []], ids=["DNG", "NEF"])
@pytest.mark.parametrize("flag", [0, 1])
def test_a_mosaic_is_refused_rather_than_its_preview_read(tags, flag):
    preview = THUMBNAIL, {"subfiletype": flag, "subifds": 1, "extratags": tags}
    for read in (decode, pixels_of):
        with pytest.raises(BadRow, match="camera raw files are not supported"):
            read(tiff(preview, (DEEP[..., 0], {"photometric": "cfa"})))


def old_style_jpeg(orientation):
    stream = saved(RGB, "JPEG", subsampling=0)
    start = stream.index(b"\xff\xda") + 14
    tags = {256: 40, 257: 24, 258: 8, 259: 6, 262: 6, 273: 8 + start, 274: orientation, 277: 3, 278: 24}
    tags |= {279: len(stream) - start, 512: 1, 513: 8, 514: len(stream)}
    entries = [
        struct.pack("<HHII", tag, 4 if tag in (273, 279, 513, 514) else 3, 1, value) for tag, value in tags.items()
    ]
    entries.append(struct.pack("<HHIHH", 530, 3, 2, 1, 1))
    head = b"II*\0" + struct.pack("<I", 8 + len(stream)) + stream
    return head + struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_old_style_jpeg_in_a_tiff_shows_what_its_jpeg_does(orientation, capfd):
    expected = ImageOps.exif_transpose(opened(saved(RGB, "JPEG", subsampling=0, exif=exif_with({274: orientation}))))
    assert np.abs(np.asarray(opened(copy_of(old_style_jpeg(orientation)).content), int) - expected).max() <= 2
    assert capfd.readouterr().err == ""


def samsung_trailer(payload):
    block = b"\0\0\x01\x0a" + struct.pack("<I", 4) + b"Data" + payload
    directory = b"SEFH" + struct.pack("<II", 106, 1) + block[:4] + struct.pack("<II", len(block), len(block))
    return block + directory + struct.pack("<I", len(directory)) + b"SEFT"


TRAILERS = {
    "none": b"",
    "zeros": bytes(9000),
    "ones": b"\xff" * 9000,
    "text": b"The rest is text. " * 500,
    "Samsung": samsung_trailer(b"1500000000000"),
    "Samsung with a picture": samsung_trailer(RGB.tobytes().replace(b"\xff", b"") * 3 + saved(RGB, "JPEG")),
}


@pytest.mark.parametrize("trailer", TRAILERS)
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"optimize": True}], ids=str
)
def test_a_jpeg_without_its_end_marker_is_read_only_if_it_is_complete(trailer, options):
    content = saved(np.tile(RGB, (2, 2, 1)), "JPEG", **options)
    np.testing.assert_array_equal(pixels_of(content[:-2] + TRAILERS[trailer]), opened(content))
    last_part = max(content.rfind(marker) for marker in (b"\xff\xda", b"\xff\xd1"))
    # A few letters may be a valid ending for the very last block.
    for length in (last_part, len(content) // 2, len(content) - (200 if trailer == "text" else 40)):
        with pytest.raises(BadRow, match="cut short"):
            decode(content[:length] + TRAILERS[trailer])


def test_jpeg_xl_is_read_in_its_depth_with_its_colour_space_and_boxes(tmp_path):
    samples = DEEP[..., :3] >> 4
    content = imagecodecs.jpegxl_encode(samples, lossless=True, bitspersample=12, usecontainer=True)
    content += box(b"Exif", bytes(4) + exif_with({315: "Lange"})[6:])
    content += box(b"brob", b"xml " + imagecodecs.brotli_encode(TITLE))
    copy = copy_of(content).content
    np.testing.assert_allclose(imagecodecs.png_decode(copy) / 65535, samples / 4095, atol=1e-5)
    assert (opened(copy).getexif()[315], said(xmp_of(copy), "title")) == ("Lange", ["Plate 12"])
    # imagecodecs declares more than 8 bits to be linear.
    assert np.abs(as_srgb(copy) - 255 * (1.055 * (samples / 4095) ** (1 / 2.4) - 0.055)).mean() < 2
    assert counted(content, tmp_path) == 24 * 40


def test_jpeg_xl_made_from_a_jpeg_is_turned_once():
    original = saved(np.kron(THUMBNAIL[..., 0], np.ones((8, 8), "u1")), "JPEG", exif=exif_with({274: 6}))
    copy = copy_of(imagecodecs.jpegxl_encode_jpeg(original)).content
    assert np.abs(decode(copy) - decode(original)).max() < 0.02


def test_jpeg_xl_is_refused_if_it_is_cut_short_or_too_large():
    content = imagecodecs.jpegxl_encode(np.stack([RGB, ~RGB]), lossless=True)
    np.testing.assert_array_equal(tifffile.imread(io.BytesIO(copy_of(content).content)), [RGB, ~RGB])
    for length in (5, len(content) // 3, len(content) - 9):
        with pytest.raises(BadRow, match="cut short"):
            list(decode_pages(content[:length]))

    def refuse(height, width):
        raise BadRow(f"{width}×{height}")

    with pytest.raises(BadRow, match="40×24"):
        next(decode_pages(content[:100], refuse))


def bmp_5(space, profile):
    rows = RGB[::-1, :, ::-1].tobytes()
    header = struct.pack("<IiiHH40x4s52xII4x", 124, 40, 24, 1, 24, space[::-1], 124 + len(rows), len(profile))
    return b"BM" + struct.pack("<I4xI", 0, 138) + header + rows + profile


def test_the_profile_of_a_bmp_or_a_gif_is_carried():
    blocks = b"".join(bytes([len(part := ADOBE_RGB[at : at + 255])]) + part for at in range(0, len(ADOBE_RGB), 255))
    gif = saved(RGB[..., 0], "GIF")[:-1] + b"!\xff\x0bICCRGBG1012" + blocks + b"\0;"
    for content in (bmp_5(b"MBED", ADOBE_RGB), gif):
        image = opened(copy_of(content, format_of(content) or "png").content)
        assert image.info["icc_profile"] == ADOBE_RGB
        np.testing.assert_array_equal(image, opened(content).convert("RGB"))


LOSSES = {
    "a colour profile": (bmp_5(b"LINK", b"C:\\a.icc\0"), "png"),
    "bits beyond 8": (tiff((DEEP[..., 0], {})), "jpeg"),
    "GeoTIFF tags": (tiff((RGB, {"extratags": [(33550, "d", 3, (1, 1, 0))]})), "tiff"),
    "private tags or boxes": (tiff((RGB, {"extratags": [(65000, "s", 0, "lamp 2")]})), "tiff"),
    "values outside 0 to 1": (tiff((np.float32([[0, 1.2]]), {})), "tiff"),
    "CMYK or Lab values": (tiff((RGBA, {"photometric": "separated"})), "tiff"),
    "an animation's timing": (saved(RGB, "GIF", save_all=True, append_images=[Image.fromarray(~RGB)]), "png"),
    "a depth or gain map": (saved(RGB, "MPO", save_all=True, append_images=[Image.fromarray(~RGB)]), "png"),
    "a JPEG's trailer or video": (saved(RGB, "JPEG") + box(b"ftyp", b"mp42"), "jpeg"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_what_a_copy_cannot_carry_is_named(name):
    assert copy_of(*LOSSES[name]).left_out == (name,)


@pytest.mark.parametrize(
    ("depth", "colour", "channels"), [(1, 0, 1), (8, 3, 1), (8, 2, 3), (8, 6, 4), (16, 0, 1), (16, 2, 3)]
)
@pytest.mark.parametrize(("height", "interlaced", "rows"), [(8, 0, 1), (8, 0, 7), (8, 1, 1), (1, 1, 1)])
def test_a_png_with_too_few_rows_fails(depth, colour, channels, height, interlaced, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    row = b"\0" + b"\xff" * -(-(1 if interlaced else 8) * depth * channels // 8)
    content = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", 8, height, depth, colour, 0, 0, interlaced))
    content += chunk(b"PLTE", b"\x80" * 768) if colour == 3 else b""
    with pytest.raises(BadRow, match="cut short"):
        pixels_of(content + chunk(b"IDAT", zlib.compress(row * rows)) + chunk(b"IEND", b""))
