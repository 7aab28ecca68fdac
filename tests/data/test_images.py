import io
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from pipeline.data.images.codec import decode, encode_png, has_image_extension, has_image_signature, read_array
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow

DEEP = np.random.default_rng(0).integers(0, 65536, (20, 28, 4), dtype=np.uint16)
RGBA = (DEEP >> 8).astype(np.uint8)
RGB, GREY = RGBA[..., :3].copy(), RGBA[..., 0].copy()
SMOOTH = np.asarray(Image.fromarray(RGB[:2, :3]).resize((64, 48), Image.Resampling.BILINEAR))


def saved(pixels, format, **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, format, **options)
    return file.getvalue()


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png16(pixels, extra=b"", size=None):
    """Written from the specification, with no codec."""
    height, width, bands = pixels.shape
    header = struct.pack(">IIBBBBB", *(size or (width, height)), 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + extra + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags.tobytes()


def assert_shows(content, expected, tolerance=1e-6):
    """`expected` is (H, W) or (H, W, 3), on [0, 1]."""
    image, expected = decode(content), np.atleast_3d(expected).transpose(2, 0, 1)
    assert (image.shape, image.dtype) == (expected.shape, np.float32)
    assert image.flags.c_contiguous
    assert image.flags.writeable
    np.testing.assert_allclose(image, expected, atol=tolerance, rtol=0)


def srgb_of_lightness(lightness):
    """CIE 15 and IEC 61966-2-1, for greys that are not very dark."""
    return 1.055 * (((lightness + 16) / 116) ** 3) ** (1 / 2.4) - 0.055


PALETTE = Image.fromarray(RGB).quantize(50)
TWO_COLOURS = np.array([[0, 65535], [32896, 0], [65535, 257]], np.uint16)
LOSSLESS = {
    **{f"{name} RGB": (saved(RGB, name), RGB / 255) for name in ("PNG", "TIFF", "BMP", "PPM", "JPEG2000")},
    **{f"{name} grey": (saved(GREY, name), GREY / 255) for name in ("PNG", "TIFF", "BMP", "PPM", "JPEG2000", "GIF")},
    **{f"{name} RGBA": (saved(RGBA, name), RGB / 255) for name in ("PNG", "TIFF", "BMP", "JPEG2000")},
    **{f"{name} grey and alpha": (saved(RGBA[..., :2], name), GREY / 255) for name in ("PNG", "TIFF", "JPEG2000")},
    **{f"{name} 1-bit": (saved(GREY > 127, name), GREY > 127) for name in ("PNG", "TIFF", "BMP", "PPM")},
    **{
        f"{name} palette": (saved(PALETTE, name), np.asarray(PALETTE.convert("RGB")) / 255)
        for name in ("PNG", "BMP", "GIF")
    },
    **{
        f"{name} first of two": (saved(GREY, name, save_all=True, append_images=[Image.fromarray(~GREY)]), GREY / 255)
        for name in ("PNG", "TIFF", "GIF")
    },
    **{f"TIFF {name}": (saved(RGB, "TIFF", compression=name), RGB / 255) for name in ("tiff_lzw", "packbits")},
    "WebP": (saved(RGBA, "WEBP", lossless=True, exact=True), RGB / 255),
    "PNG 16-bit grey": (png16(DEEP[..., :1]), DEEP[..., 0] / 65535),
    "PNG 16-bit grey and alpha": (png16(DEEP[..., :2]), DEEP[..., 0] / 65535),
    "PNG 16-bit RGB": (png16(DEEP[..., :3]), DEEP[..., :3] / 65535),
    "PNG 16-bit RGBA": (png16(DEEP), DEEP[..., :3] / 65535),
    "PNG 16-bit with a bad profile": (
        png16(DEEP, chunk(b"iCCP", b"x\0\0" + zlib.compress(b"?"))),
        DEEP[..., :3] / 65535,
    ),
    "PNG with broken EXIF": (saved(RGB, "PNG", exif=b"Exif\0\0broken"), RGB / 255),
    "TIFF 12-bit": (tiff(DEEP[..., 0] >> 4, bitspersample=12), (DEEP[..., 0] >> 4) / 4095),
    "TIFF 16-bit big-endian": (tiff(DEEP[..., 0], byteorder=">"), DEEP[..., 0] / 65535),
    "TIFF 16-bit tiled": (tiff(DEEP[..., :3], tile=(16, 16), compression="zstd", bigtiff=True), DEEP[..., :3] / 65535),
    "TIFF planar": (tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), RGB / 255),
    "TIFF float": (tiff(RGB / 255, photometric="rgb"), RGB / 255),
    "TIFF float that overshoots": (tiff(np.float32(GREY / 200 - 0.1)), (GREY / 200 - 0.1).clip(0, 1)),
    "TIFF white is zero": (tiff(GREY, photometric="miniswhite"), 1 - GREY / 255),
    "TIFF fax": (saved(GREY > 127, "TIFF", compression="group4"), GREY > 127),
    "TIFF palette": (tiff(GREY % 2, colormap=np.tile(TWO_COLOURS, 128)), TWO_COLOURS.T[GREY % 2] / 65535),
    "TIFF palette from Pillow": (saved(PALETTE, "TIFF"), np.asarray(PALETTE.convert("RGB")) / 255),
    "TIFF CMYK": (tiff(DEEP, photometric="separated"), (1 - DEEP[..., :3] / 65535) * (1 - DEEP[..., 3:] / 65535)),
    "PPM 16-bit": (b"P6\n28 20\n65535\n" + DEEP[..., :3].astype(">u2").tobytes(), DEEP[..., :3] / 65535),
    "PGM 16-bit": (b"P5 28 20 65535\n" + DEEP[..., 0].astype(">u2").tobytes(), DEEP[..., 0] / 65535),
    "PGM 12-bit": (b"P5\n28 20\n4095\n" + (DEEP[..., 0] >> 4).astype(">u2").tobytes(), (DEEP[..., 0] >> 4) / 4095),
    "PGM plain": (b"P2\n# a comment that is longer than a signature\n2 1\n15\n5 15\n", [[1 / 3, 1]]),
    "PPM plain 10-bit": (b"P3\n1 1\n1000\n1 500 # half\n1000\n", [[[0.001, 0.5, 1]]]),
    "JPEG 2000 16-bit": (imagecodecs.jpeg2k_encode(DEEP[..., :3].copy(), level=0), DEEP[..., :3] / 65535),
    "JPEG 2000 12-bit": (
        imagecodecs.jpeg2k_encode(DEEP[..., 0] >> 4, level=0, bitspersample=12, codecformat="j2k"),
        (DEEP[..., 0] >> 4) / 4095,
    ),
    "AVIF 10-bit": (imagecodecs.avif_encode(DEEP[..., :3] >> 6, 100, bitspersample=10), (DEEP[..., :3] >> 6) / 1023),
    "AVIF 12-bit": (imagecodecs.avif_encode(DEEP[..., :3] >> 4, 100, bitspersample=12), (DEEP[..., :3] >> 4) / 4095),
    "one pixel": (saved(RGB[:1, :1], "PNG"), RGB[:1, :1] / 255),
}
CMYK = Image.fromarray(SMOOTH).convert("CMYK")
LOSSY = {
    "JPEG": (saved(SMOOTH, "JPEG", quality=98), SMOOTH / 255),
    "JPEG progressive": (saved(SMOOTH, "JPEG", quality=98, progressive=True), SMOOTH / 255),
    "JPEG with a trailer": (saved(SMOOTH, "JPEG", quality=98) + b"\xff\xda video \0\0\0", SMOOTH / 255),
    "JPEG grey": (saved(SMOOTH[..., 0], "JPEG", quality=98), SMOOTH[..., 0] / 255),
    "JPEG CMYK": (saved(CMYK, "JPEG", quality=98), SMOOTH / 255),
    "WebP lossy": (saved(SMOOTH, "WEBP", quality=98), SMOOTH / 255),
    "AVIF": (saved(SMOOTH, "AVIF", quality=98), SMOOTH / 255),
    "AVIF grey": (saved(SMOOTH[..., 0], "AVIF", quality=98), SMOOTH[..., 0] / 255),
    "TIFF JPEG": (tiff(SMOOTH, compression="jpeg"), SMOOTH / 255),
    "TIFF JPEG from libtiff": (saved(SMOOTH, "TIFF", compression="jpeg", quality=98), SMOOTH / 255),
    "TIFF JPEG CMYK": (saved(CMYK, "TIFF", compression="jpeg", quality=98), SMOOTH / 255),
    "TIFF YCbCr": (saved(Image.fromarray(SMOOTH).convert("YCbCr"), "TIFF"), SMOOTH / 255),
}
FILES = LOSSLESS | LOSSY


@pytest.mark.parametrize("name", FILES)
def test_every_format_and_depth_gives_back_what_was_stored(name):
    content, expected = FILES[name]
    assert_shows(content, expected, 1e-6 if name in LOSSLESS else 0.05)
    assert has_image_signature(content[:32])


@pytest.mark.parametrize("name", [name for name in FILES if "plain" not in name])
def test_a_file_cut_short_is_refused_or_still_has_all_its_pixels(name, capfd, caplog, recwarn):
    content = FILES[name][0]
    whole, refusals = decode(content), 0
    for length in np.linspace(1, len(content) - 1, 25, dtype=int):
        try:
            np.testing.assert_array_equal(decode(content[:length]), whole)
        except BadRow:
            refusals += 1
    assert refusals > 5
    assert (capfd.readouterr().err, caplog.text, recwarn.list) == ("", "", [])


@pytest.mark.parametrize("progressive", [False, True])
def test_half_a_jpeg_is_refused_even_if_zeros_fill_it_up(progressive):
    content = saved(np.tile(RGB, (4, 4, 1)), "JPEG", progressive=progressive)
    for ending in (b"", bytes(len(content) * 4)):
        with pytest.raises(BadRow, match="JPEG file is damaged or cut short"):
            decode(content[: len(content) // 2] + ending)


@pytest.mark.parametrize("orientation", range(10))
def test_orientation_is_applied_once_in_every_format(orientation):
    def upright(pixels):
        return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(saved(pixels, "PNG", exif=tags))))) / 255

    tags = exif(orientation)
    assert_shows(saved(RGB, "PNG", exif=tags), upright(RGB))
    assert_shows(saved(RGB, "WEBP", exif=tags, lossless=True), upright(RGB))
    assert_shows(png16(RGB.astype(int) * 257, chunk(b"eXIf", tags[6:])), upright(RGB))
    assert_shows(tiff(RGB, extratags=[(274, "H", 1, orientation)]), upright(RGB))
    for name in ("JPEG", "AVIF"):
        assert_shows(saved(SMOOTH, name, exif=tags, quality=98), upright(SMOOTH), 0.05)


def test_cmyk_goes_through_its_profile():
    # A profile for a press on which only cyan prints, and prints neutral: L* falls from 100 to 0.
    ramp = bytes(range(256))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + (np.eye(3) * 65536).astype(">i4").tobytes()
    table += ramp * 4 + bytes([255, 128, 128]) * 8 + bytes([0, 128, 128]) * 8 + ramp * 3
    header = struct.pack(">I4x4s12s12x4s88x", 144 + len(table), b"\2\x10\0\0", b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    inks = np.dstack([SMOOTH, SMOOTH[..., 1]]) // 4 * 3
    expected = srgb_of_lightness(100 - 100 / 255 * inks[..., [0, 0, 0]])

    assert_shows(tiff(inks, photometric="separated", iccprofile=profile), expected, 0.01)
    assert_shows(saved(Image.fromarray(inks, "CMYK"), "JPEG", icc_profile=profile, quality=100), expected, 0.02)


@pytest.mark.parametrize("bits", [8, 16])
def test_lab_gives_the_published_colours(bits):
    # sRGB's green is (87.82, -79.27, 80.99) under D50 (CSS Color 4); the rest are greys.
    lab = np.array([[[87.82, -79.27, 80.99], [60, 0, 0], [100, 0, 0], [0, 0, 0]]])
    stored = np.rint(lab * [(2**bits - 1) / 100, 2 ** (bits - 8), 2 ** (bits - 8)]).astype(int).astype(f"u{bits // 8}")
    expected = [[[0, 1, 0], [srgb_of_lightness(60)] * 3, [1, 1, 1], [0, 0, 0]]]
    assert_shows(tiff(stored, photometric="cielab"), expected, 0.07 if bits == 8 else 0.005)


def huge_tiff():
    file = io.BytesIO(tiff(GREY))
    with tifffile.TiffFile(file) as opened:
        for name in ("ImageWidth", "ImageLength"):
            opened.pages.first.tags[name].overwrite(60_000)
    return file.getvalue()


BAD = {
    "empty": (b"", "is empty"),
    "text": (b"<html>404 Not Found</html>", "not an image in a supported format: PNG, JPEG"),
    "HEIC": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100), "the HEIC file is damaged"),
    "JPEG XL": (b"\xff\x0a" + bytes(100), "the JPEG XL file is damaged"),
    "OpenEXR": (b"v/1\x01" + bytes(100), "OpenEXR files are not supported. Convert"),
    "EPS": (saved(RGB, "EPS"), "not an image in a supported format"),
    "another of Pillow's": (saved(RGB, "PCX"), "not an image in a supported format"),
    "DNG": (tiff(RGB, extratags=[(50706, "B", 4, (1, 4, 0, 0))]), "camera raw"),
    "large PNG": (png16(DEEP, size=(15_000, 10_001)), "15,000×10,001, past the limit of 150,000,000 pixels"),
    "huge PNG": (png16(DEEP, size=(10**6, 10**6)), "limit of 150,000,000 pixels"),
    "huge TIFF": (huge_tiff(), "60,000×60,000, past the limit"),
    "floats up to 255": (tiff(np.float32([[0, 255]])), r"from 0 to 255. Scale them to \[0, 1\]"),
    "floats from -1": (tiff(np.float32([[-1, 1]])), "from -1 to 1"),
    "NaN": (tiff(np.float32([[0, np.nan]])), "nan"),
    "signed": (tiff(GREY.astype(np.int16)), "int16 samples"),
    "32-bit": (tiff(GREY.astype(np.uint32)), "uint32 samples"),
    "spectral bands": (tiff(DEEP, photometric="minisblack", planarconfig="contig"), "4 MINISBLACK samples"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_file_that_cannot_be_read_gives_its_cause(name, recwarn):
    content, cause = BAD[name]
    with pytest.raises(BadRow, match=cause):
        decode(content)
    assert not recwarn


def test_names_of_images_are_known_in_any_letter_case():
    assert all(map(has_image_extension, ["a.png", "b/A.JPG", "a.b.Tiff", "IMG_1.HEIC", "x.pgm", "x.jp2"]))
    assert not any(map(has_image_extension, ["png", "a.png.txt", "a.png/notes", "a.parquet", "ajpg"]))


@pytest.mark.parametrize(
    "head",
    [
        b"",
        b"BMW,Audi,Volvo\n1,2,3\n4,5,6\n7,8,9\n",
        b"P1,P2,P3\n1,2,3\n",
        b"P1 is the most urgent priority",
        b"P1 10 20 are the first readings",
        b"P2 #4 is still open",
        b"RIFF\x24\0\0\0WAVEfmt ",
        b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom",
        b"PAR1\x15\x04",
    ],
)
def test_other_files_have_no_image_signature(head):
    assert not has_image_signature(head[:32])


def test_png_is_clamped_and_rounded_but_never_stretched():
    def levels(image):
        return np.asarray(Image.open(io.BytesIO(encode_png(np.float32(image)))))

    assert levels([[[-3, 0.4 / 255, 0.6 / 255, 7]]]).tolist() == [[0, 0, 1, 255]]
    assert levels([[[0.4, 0.6]]]).tolist() == [[102, 153]]
    np.testing.assert_array_equal(levels(RGB.transpose(2, 0, 1) / 255), RGB)


def test_reading_a_small_png_imports_no_heavy_library():
    script = (
        "import sys, pipeline.configuration, pipeline.evaluation.metrics, pipeline.evaluation.report.render;"
        "from pipeline.data.images.codec import decode; decode(sys.stdin.buffer.read());"
        "print(sorted({'torch', 'imagecodecs', 'tifffile', 'skimage', 'scipy'} & set(sys.modules)))"
    )
    run = subprocess.run([sys.executable, "-c", script], input=saved(RGB, "PNG"), capture_output=True, check=True)
    assert run.stdout.strip() == b"[]"


@pytest.fixture
def awkward():
    if "SCOREPIPE_TEST_DATA" not in os.environ:
        pytest.skip("SCOREPIPE_TEST_DATA does not name the folder of real files")
    return Path(os.environ["SCOREPIPE_TEST_DATA"], "awkward")


def test_real_files_agree_with_a_second_decoder(awkward, capfd):
    """libpng checks the PNGs that Pillow reads here. Pillow checks tifffile and imagecodecs, to its 8 bits."""
    paths = [path for path in sorted(awkward.glob("*/*")) if path.suffix not in (".heic", ".heif")]
    assert len(paths) > 200
    for path in paths:
        image = decode(path.read_bytes()).transpose(1, 2, 0)
        assert capfd.readouterr().err == "", path
        if path.name in ("shapes_lzw_12bps.tif", "shapes_lzw_predictor3.tif"):
            path = path.with_name("shapes_lzw.tif")  # The same picture, in a form that Pillow reads.
        other = ImageOps.exif_transpose(Image.open(path))
        if path.suffix == ".png" and other.mode in ("1", "L", "P", "I;16"):
            samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
            expected = samples[..., : image.shape[2]] / np.iinfo(samples.dtype).max
        elif other.mode.startswith("I;16"):
            expected = np.atleast_3d(other) / 65535
        elif other.mode == "CMYK" and "icc_profile" in other.info:
            profiles = io.BytesIO(other.info["icc_profile"]), ImageCms.createProfile("sRGB")
            expected = np.asarray(ImageCms.profileToProfile(other, *profiles, outputMode="RGB")) / 255
        else:
            expected = np.asarray(other.convert("RGB"))[..., : image.shape[2]] / np.float32(255)
        assert image.shape == expected.shape, path
        assert np.abs(image - expected).mean() < 1.5 / 255, path
        capfd.readouterr()


def test_one_photograph_in_eight_orientations_looks_the_same(awkward):
    first, *others = (decode(path.read_bytes()) for path in sorted(awkward.glob("exif-orientation-examples/*")))
    assert len(others) == 7
    # Each has its own number printed on it.
    assert max(np.abs(other - first).mean() for other in others) < 0.02


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), (">f8", "F"), ("u1", "C"), ("?", "F")])
def test_an_array_reads_as_numpy_wrote_it_unless_it_is_cut_short(tmp_path, version, dtype, order):
    values, file = np.arange(6000).reshape(60, 100).astype(dtype, order), tmp_path / "kernel.npy"
    with file.open("wb") as stream:
        np.lib.format.write_array(stream, values, version)
    np.testing.assert_array_equal(read_array(Location.parse(str(file), "kernel")), values)
    for length, cause in ((-1, "cut short"), (20, r"not a \.npy file")):
        file.write_bytes(file.read_bytes()[:length])
        with pytest.raises(BadRow, match=cause):
            read_array(Location.parse(str(file), "kernel"))
