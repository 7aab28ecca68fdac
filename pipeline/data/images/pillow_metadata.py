"""The metadata of the files that Pillow opens, with what it overlooks in each format."""

import struct
from dataclasses import replace
from typing import Any

from pipeline.data.images.boxes import boxes, first_box
from pipeline.data.images.exif import resolution
from pipeline.data.images.iptc import PHOTOSHOP_PREFIX, from_photoshop
from pipeline.data.images.jp2 import jp2_metadata
from pipeline.data.images.jpeg import xmp_packets
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.metadata import EXIF_PREFIX, Metadata, stated_dpi
from pipeline.data.images.png_chunks import exif_in_text, with_png_chunks
from pipeline.data.images.profiles import colour_space

_BMP_HEADER = 14
_READ_SEGMENTS = (b"JFIF", b"Exif", b"http://ns.adobe.com/", b"ICC_PROFILE", b"MPF\0", b"Adobe", PHOTOSHOP_PREFIX)
_GIF_PROFILE, _GIF_XMP = b"!\xff\x0bICCRGBG1012", b"!\xff\x0bXMP DataXMP"


def metadata_of(image: Any, content: bytes) -> Metadata:
    info = image.info
    if image.format == "JPEG2000":
        return jp2_metadata(content, info.get("comment", b""))
    exif = info.get("exif") or exif_in_text(info)
    exif, comment = exif.removeprefix(EXIF_PREFIX), info.get("comment") if image.format != "PNG" else None
    # Pillow makes one up for a JPEG that has none.
    own = info.get("dpi") if image.format not in ("JPEG", "MPO") or info.get("jfif_unit") else None
    metadata = Metadata(
        info.get("icc_profile") or None,
        stated_dpi(own, resolution(exif)),
        exif or None,
        (info["xmp"],) if info.get("xmp") else (),
        comment=comment or b"",
    )
    match image.format:
        case "PNG":
            return with_png_chunks(metadata, content)
        case "JPEG" | "MPO":
            return _with_jpeg_segments(metadata, image)
        case "AVIF":
            return _with_avif_properties(metadata, content)
        case "BMP":
            return _with_bmp_profile(metadata, content)
        case "GIF":
            return _with_gif_extensions(metadata, content)
    return metadata


def _with_jpeg_segments(metadata: Metadata, image: Any) -> Metadata:
    segments = [data for _, data in image.applist]
    resources = (each.removeprefix(PHOTOSHOP_PREFIX) for each in segments if each.startswith(PHOTOSHOP_PREFIX))
    iptc, left_out = from_photoshop(b"".join(resources))
    signed = any(marker == "APP11" and b"c2pa" in data[:64] for marker, data in image.applist)
    for marker, data in image.applist:
        if marker == "APP11" and signed:
            left_out.add(LeftOut.CREDENTIALS)
        elif marker != "COM" and any(data) and not data.startswith(_READ_SEGMENTS):
            left_out.add(LeftOut.PREVIEW if data.startswith(b"JFXX") else LeftOut.PRIVATE)
    if any(each.startswith(b"ICC_PROFILE\0") for each in segments) and not metadata.icc:
        left_out.add(LeftOut.PROFILE)
    # Of several comments, Pillow keeps only the last.
    comment = b"\n".join(data for marker, data in image.applist if marker == "COM")
    return replace(metadata.lacking(*left_out), xmp=xmp_packets(segments), iptc=iptc, comment=comment)


def _with_avif_properties(metadata: Metadata, content: bytes) -> Metadata:
    meta = first_box(content, b"meta")[4:]
    properties, left_out = list(boxes(first_box(meta, b"iprp", b"ipco"))), set()
    own = _of_primary_item(meta)
    for kind, data in (each for index, each in enumerate(properties, 1) if index in own):
        if kind == b"colr" and data[:4] == b"nclx" and not metadata.icc:
            metadata = replace(metadata, cicp=colour_space(*struct.unpack_from(">HH", data, 4)))
        elif kind in (b"clli", b"mdcv"):
            left_out.add(LeftOut.MASTERING)
    auxiliary = (bytes(data) for kind, data in properties if kind == b"auxC")
    if b"tmap" in bytes(first_box(content, b"ftyp")) or any(b"alpha" not in each for each in auxiliary):
        left_out.add(LeftOut.MAP)
    if first_box(first_box(meta, b"iref")[4:], b"thmb"):
        left_out.add(LeftOut.PREVIEW)
    return metadata.lacking(*left_out)


def _of_primary_item(meta: memoryview) -> list[int]:
    """The numbers of its properties. Alpha and gain maps are items too, with colour spaces of their own."""
    primary, table = int.from_bytes(first_box(meta, b"pitm")[4:]), first_box(meta, b"iprp", b"ipma")
    place = 8
    while place + 5 <= len(table):
        start, width = place + (5 if table[0] else 3), 1 + (table[3] & 1)
        end = start + width * table[start - 1]
        if int.from_bytes(table[place : start - 1]) == primary:
            # The highest bit tells whether a property is essential.
            return [int.from_bytes(table[at : at + width]) % 2 ** (8 * width - 1) for at in range(start, end, width)]
        place = end
    return []


def _with_bmp_profile(metadata: Metadata, content: bytes) -> Metadata:
    """Headers from version 4 on name a colour space, which may be calibrated, linked to, or embedded."""
    header = content[_BMP_HEADER : _BMP_HEADER + min(124, content[_BMP_HEADER])]
    space = header[56:60][::-1] if len(header) >= 108 else b""
    if space == b"MBED" and len(header) == 124:
        start, size = struct.unpack_from("<II", header, 112)
        if (profile := content[_BMP_HEADER + start :][:size]) and len(profile) == size:
            return replace(metadata, icc=profile)
    stated = space in (b"MBED", b"LINK") or (space == bytes(4) and any(header[60:108]))
    return metadata.lacking(LeftOut.PROFILE) if stated else metadata


def _with_gif_extensions(metadata: Metadata, content: bytes) -> Metadata:
    if (place := content.find(_GIF_PROFILE)) >= 0:
        place, blocks = place + len(_GIF_PROFILE), []
        while place < len(content) and (length := content[place]):
            blocks.append(content[place + 1 : place + 1 + length])
            place += 1 + length
        metadata = replace(metadata, icc=b"".join(blocks) or None)
    if (place := content.find(_GIF_XMP)) >= 0:
        # It is not cut into blocks. A ramp of bytes follows it, which leads any reader of blocks to its end.
        metadata = replace(metadata, xmp=(content[place + len(_GIF_XMP) : content.find(b"\x01\xff\xfe", place)],))
    return metadata
