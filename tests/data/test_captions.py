"""A copy keeps what was said about its original, wherever that was kept, and says where it came from."""

import hashlib
import re
import struct
import xml.etree.ElementTree as ET
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import ExifTags, ImageOps, PngImagePlugin

from pipeline.data.images.codec import decode_pages
from pipeline.data.images.writer import Origin, PageWithProvenance, encode_copy
from tests.data.copying import (
    RECORD,
    RGB,
    array,
    copy_of,
    exif_with,
    opened,
    packet,
    said,
    saved,
    segment,
    tiff,
    xmp_of,
)

FORMATS = ["png", "tiff", "jpeg", "jp2", "webp", "jxl"]
CAPTION = array("dc:description", "Alt", "Harbour")
ORIGIN = Origin("1962/a & <b>.jpg", "ab" * 32)
EXTENSION = b"http://ns.adobe.com/xmp/extension/\0"


def iim(*datasets):
    return b"".join(struct.pack(">BBBH", 0x1C, *number, len(value)) + value for number, value in datasets)


def with_iptc(container, datasets, xmp=b""):
    resources = b"8BIM\x03\xed\x01a\0\0\0\x01x\0" + b"8BIM\x04\x04\0\0" + struct.pack(">I", len(datasets)) + datasets
    if container == "JPEG":
        parts = (segment(0xED, b"Photoshop 3.0\0" + part) for part in (resources[:30], resources[30:]))
        return saved(RGB, "JPEG", xmp=xmp, extra=b"".join(parts))
    if container.startswith("PNG"):
        info, data = PngImagePlugin.PngInfo(), resources if "8BIM" in container else datasets
        info.add_text("Raw profile type iptc", f"\nIPTC profile\n{len(data):8}\n{data.hex()}\n", zip=True)
        if xmp:
            info.add_itxt("XML:com.adobe.xmp", xmp.decode())
        return saved(RGB, "PNG", pnginfo=info)
    words = np.frombuffer(datasets + bytes(-len(datasets) % 4), "<u4").tolist()
    tag = (34377, "B", len(resources), resources) if "8BIM" in container else (33723, "I", len(words), words)
    return tiff((RGB, {"extratags": [tag, *([(700, "B", len(xmp), xmp)] if xmp else [])]}))


@pytest.mark.parametrize("container", ["JPEG", "PNG", "PNG 8BIM", "TIFF", "TIFF 8BIM"])
@pytest.mark.parametrize(
    ("declared", "encoding", "text"),
    [
        (b"\x1b%G", "utf-8", "東京 <&>"),
        (b"", "utf-8", "Žižkov"),
        (b"", "cp1252", "Café €"),
        (b"\x1b-L", "iso8859_5", "Омск"),
    ],
)
def test_iptc_reaches_the_copy_in_its_character_set(container, declared, encoding, text):
    datasets = iim(((1, 90), declared), ((2, 25), b"boats"), ((2, 25), b"dawn"), ((2, 120), text.encode(encoding)))
    datasets += iim(((2, 116), b"Town"), ((2, 110), b"Agency"), ((2, 55), b"19620417"), ((2, 60), b"143000+0100"))
    copy = copy_of(with_iptc(container, datasets), "tiff")
    found = [said(xmp_of(copy.content), name) for name in ("description", "subject", "rights", "Credit", "DateCreated")]
    assert found == [[text], ["boats", "dawn"], ["Town"], ["Agency"], ["1962-04-17T14:30:00+01:00"]]
    assert copy.left_out == ()


@pytest.mark.parametrize("container", ["JPEG", "PNG", "TIFF"])
def test_xmp_wins_over_iptc_unless_it_is_blank(container):
    datasets = iim(((2, 120), b"Older"), ((2, 5), b"Plate 3"), ((2, 118), b"A contact")) + b"\x1c\x02\x19\x7f\0cut"
    copy = copy_of(with_iptc(container, datasets, packet(CAPTION + array("dc:title", "Alt", " "))))
    assert [said(xmp_of(copy.content), name) for name in ("description", "title")] == [["Harbour"], ["Plate 3"]]
    assert copy.left_out == ("IPTC fields that XMP lacks", "unreadable IPTC data")


@pytest.mark.parametrize("wanted", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_sidecar_wins_and_keywords_are_joined(wanted, encoding):
    own = packet(CAPTION + array("dc:subject", "Bag", "boats", "dawn"), 'photoshop:Credit="Agency"')
    sidecar = packet(array("dc:description", "Alt", "Náměstí") + array("dc:subject", "Bag", "dawn", "market"))
    copy = copy_of(saved(RGB, "JPEG", xmp=own), wanted, ORIGIN._replace(sidecar=sidecar.decode().encode(encoding)))
    again = copy_of(copy.content)
    assert (copy.format, copy.left_out, again.left_out) == (wanted, (), ())
    for content in (copy.content, again.content):
        found = [said(xmp_of(content), name) for name in ("description", "subject", "Credit")]
        assert found == [["Náměstí"], ["dawn", "market", "boats"], ["Agency"]]


@pytest.mark.parametrize(
    "bad",
    [
        b'<!DOCTYPE x [<!ENTITY e "expanded">]>' + packet(array("dc:title", "Alt", "&e;")),
        packet(array("dc:title", "Alt", "expanded"))[:-30],
        packet("<dc:title>" * 2000 + "expanded" + "</dc:title>" * 2000),
        b"<html>expanded</html>",
    ],
    ids=["entity", "cut", "deep", "no RDF"],
)
def test_unreadable_xmp_is_named_and_costs_nothing_else(bad):
    beside = copy_of(saved(RGB, "JPEG", xmp=packet(CAPTION)), "png", ORIGIN._replace(sidecar=bad))
    within = copy_of(saved(RGB, "JPEG", xmp=bad), "png", ORIGIN._replace(sidecar=packet(CAPTION)))
    assert (beside.left_out, within.left_out) == (("an unreadable sidecar",), ("unreadable XMP",))
    for copy in (beside, within):
        assert said(xmp_of(copy.content), "description") == ["Harbour"]
        assert b"expanded" not in copy.content


def test_xmp_stays_well_formed_whatever_its_prefixes_and_texts():
    odd = (
        b'<RDF xmlns="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><!-- </rdf:RDF> --><Description xmlns:dc="urn:own">'
        b"<dc:a><![CDATA[</rdf:RDF> tiff:Orientation='6' & ]]>&#13;x&#0;y\x07caf\xe9</dc:a></Description></RDF>\0\0junk"
    )
    origin = Origin("a\udce9\x01.jpg", "0" * 64, packet(CAPTION))
    copy = copy_of(saved(RGB, "JPEG", xmp=odd), "png", origin)
    root = ET.fromstring(opened(copy.content).info["xmp"])
    assert root.findtext(".//{urn:own}a") == "</rdf:RDF> tiff:Orientation='6' & \rx y café"
    assert root.find(".//{http://purl.org/dc/elements/1.1/}description") is not None
    assert said(root, "SourceFile")[0].startswith("a%E9")


def test_extended_xmp_is_joined_and_split_again():
    long = "".join(f"{number} é " for number in range(20_000))
    extended = packet(array("dc:description", "Alt", long))
    guid = hashlib.md5(extended).hexdigest().upper()
    parts = [
        segment(0xE1, EXTENSION + guid.encode() + struct.pack(">II", len(extended), at) + extended[at : at + 60_000])
        for at in range(0, len(extended), 60_000)
    ]
    standard = packet(array("dc:title", "Alt", "Plate"), f'note:HasExtendedXMP="{guid}"')
    original = saved(RGB, "JPEG", xmp=standard, extra=b"".join(reversed(parts)))
    root = xmp_of(copy_of(original).content)
    assert [said(root, name) for name in ("description", "title", "HasExtendedXMP")] == [[long], ["Plate"], []]

    copy = copy_of(original, "jpeg", ORIGIN)
    image = opened(copy.content)
    pieces = [data.removeprefix(EXTENSION) for _, data in image.applist if data.startswith(EXTENSION)]
    rest, root = b"".join(piece[40:] for piece in pieces), ET.fromstring(image.info["xmp"])
    assert (copy.format, copy.left_out) == ("jpeg", ())
    assert said(root, "HasExtendedXMP") == [hashlib.md5(rest).hexdigest().upper()]
    assert struct.unpack(">II", pieces[-1][32:40]) == (len(rest), len(rest) - len(pieces[-1][40:]))
    assert (said(root, "Restored"), said(ET.fromstring(rest), "description")) == ([RECORD], [long])
    for some in (parts[:1], []):
        assert "unreadable XMP" in copy_of(saved(RGB, "JPEG", xmp=standard, extra=b"".join(some))).left_out


def struct_of(name, form, fields):
    if form == "elements":
        inside = "".join(f"<{key}>{value}</{key}>" for key, value in fields.items())
        return f'<{name} rdf:parseType="Resource">{inside}</{name}>'
    inside = " ".join(f'{key}="{value}"' for key, value in fields.items())
    return f"<{name} {inside}/>" if form == "attributes" else f"<{name}><rdf:Description {inside}/></{name}>"


@pytest.mark.parametrize("form", ["elements", "attributes", "description"])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("scale", [1, 2])
def test_a_region_stays_on_its_face(form, orientation, scale):
    picture = np.zeros((20, 40, 3), "u1")
    picture[4:8, 6:10] = 255
    area = struct_of("rs:Area", form, {"area:x": 0.2, "area:y": 0.3, "area:w": 0.1, "area:h": 0.2})
    box = {"ext:rbUnit": "pixel", "ext:rbX": 6, "ext:rbY": 4, "ext:rbW": 4, "ext:rbH": 4}
    item = '<rdf:Bag><rdf:li rdf:parseType="Resource">{}</rdf:li></rdf:Bag>'.format
    regions = packet(
        '<rs:Regions rdf:parseType="Resource">'
        + struct_of("rs:AppliedToDimensions", form, {"dim:w": 40, "dim:h": 20})
        + f"<rs:RegionList>{item(area)}</rs:RegionList></rs:Regions>"
        + '<MP:RegionInfo rdf:parseType="Resource"><MPRI:Regions><rdf:Bag>'
        + struct_of("rdf:li", form, {"MPReg:Rectangle": "0.15, 0.2, 0.1, 0.2"})
        + "</rdf:Bag></MPRI:Regions></MP:RegionInfo>"
        + f"<ext:ImageRegion>{item(struct_of('ext:RegionBoundary', form, box))}</ext:ImageRegion>",
        f'tiff:Orientation="{orientation}"',
    )
    inside, beside = (regions, None) if scale == 1 else (b"", regions)
    original = saved(picture, "WEBP", lossless=True, exif=exif_with({274: orientation}), xmp=inside)
    (page,) = decode_pages(original)
    page = page.showing(page.pixels.repeat(scale, 1).repeat(scale, 2))
    copy = encode_copy(iter([PageWithProvenance(page, RECORD)]), "png", ORIGIN._replace(sidecar=beside))
    image, root = ImageOps.exif_transpose(opened(copy.content)), xmp_of(copy.content)
    left, top, right, bottom = image.getbbox()
    face = np.array([left, top, right - left, bottom - top])
    x, y, w, h = face / (image.size * 2)

    def numbers(path, *names):
        return [float(said(root.find(path), name)[0]) for name in names]

    assert copy.left_out == ()
    assert numbers(".//{*}Area", *"xywh") == pytest.approx([x + w / 2, y + h / 2, w, h])
    assert numbers(".//{*}AppliedToDimensions", *"wh") == list(image.size)
    assert list(map(float, said(root, "Rectangle")[0].split(","))) == pytest.approx([x, y, w, h])
    assert numbers(".//{*}RegionBoundary", "rbX", "rbY", "rbW", "rbH") == list(face)


@pytest.mark.parametrize("wanted", FORMATS)
def test_a_copy_has_its_own_identity_and_names_its_original(wanted):
    unique = "0123456789abcdef" * 2
    exif = exif_with({ExifTags.IFD.Exif: {ExifTags.Base.ImageUniqueID: unique}})
    xmp = packet("<xmpMM:InstanceID>instance</xmpMM:InstanceID>", 'xmpMM:DocumentID="master"')
    original = saved(RGB, "JPEG", xmp=xmp, exif=exif)
    first, second = (copy_of(original, wanted, ORIGIN).content for _ in range(2))
    root = xmp_of(first)
    ids = [said(xmp_of(each), name)[0] for each in (first, second) for name in ("DocumentID", "InstanceID")]
    assert len({*ids, "master", "instance"}) == 6
    source = root.find(".//{*}DerivedFrom")
    assert [said(source, name) for name in ("documentID", "instanceID", "filePath")] == [
        ["master"],
        ["instance"],
        [ORIGIN.name],
    ]
    assert said(root, "SourceSHA256") == [ORIGIN.sha256]
    assert abs(datetime.now(UTC) - datetime.fromisoformat(said(root, "when")[0])).total_seconds() < 600
    assert unique.encode() not in first
    third = copy_of(first, "png", ORIGIN).content
    assert re.fullmatch("[0-9a-f]{32}", opened(third).getexif().get_ifd(0x8769)[ExifTags.Base.ImageUniqueID])
    assert [said(xmp_of(third), name) for name in ("OriginalDocumentID", "documentID", "action")] == [
        ["master"],
        ids[:1],
        ["derived"] * 2,
    ]
    assert copy_of(original, wanted) == copy_of(original, wanted)
    assert said(xmp_of(copy_of(original, wanted).content), "DocumentID") == []


@pytest.mark.parametrize("earlier", [None, "jpeg", "png", "jp2", "tiff"])
def test_a_tiff_gets_no_caption_that_nobody_wrote(earlier):
    original = saved(RGB, "JPEG2000")
    content = copy_of(copy_of(original, earlier).content if earlier else original, "tiff").content
    assert ExifTags.Base.ImageDescription not in opened(content).tag_v2
    assert said(xmp_of(content), "UserComment") == []


def test_texts_with_no_place_in_the_copy_go_into_its_xmp_or_are_named():
    info = PngImagePlugin.PngInfo()
    info.add_text("Title", "Žižkov", zip=True), info.add_text("Author", "José", zip=True), info.add_text("Box", "12")
    copy = copy_of(saved(RGB, "PNG", pnginfo=info), "tiff")
    assert [said(xmp_of(copy.content), name) for name in ("title", "creator")] == [["Žižkov"], ["José"]]
    assert copy.left_out == ("a comment or a PNG's texts",)
    for wanted in ("tiff", "jp2"):
        copy = copy_of(saved(RGB, "JPEG", comment=b"Box 12", exif=exif_with({270: "Harbour"})), wanted)
        assert said(xmp_of(copy.content), "UserComment") == ["Box 12"]
