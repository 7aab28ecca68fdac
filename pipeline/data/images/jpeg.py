"""What Pillow leaves to us in a JPEG: whether it is complete, its tables, and XMP that is too long for one segment."""

import hashlib
import io
import re
import struct
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from PIL import Image, JpegImagePlugin

from pipeline.data.images.metadata import EXIF_PREFIX, Metadata
from pipeline.data.images.xmp import Packet

QUALITY = 95
MAX_SIDE, MAX_SEGMENT = 65_500, 65_000
MAX_EXIF = 65_533 - len(EXIF_PREFIX)
"""Many cameras fill the whole segment."""
END = b"\xff\xd9"
_XMP, _EXTENSION = b"http://ns.adobe.com/xap/1.0/\0", b"http://ns.adobe.com/xmp/extension/\0"
_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")
_FILLER = re.compile(rb"\0{64}|[\0\t\n\r -~]{128}")
"""Coded pixels look random, so a run of zeros or of text is something else."""
_FRAMES, _SCAN = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}, 0xDA
_BETWEEN_SCANS = {0xC4, 0xCC, _SCAN, 0xDB, 0xDD, 0xFE}
_FIRST_PROPERTIES = ("dc:", "scorepipe:", "xmpMM:")


def trailer_start(content: bytes) -> int:
    """Where a Samsung phone's trailer starts, by the directory at its end. Without one, the end of the file."""
    directory = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    if not content.endswith(b"SEFT") or directory < 0 or not content.startswith(b"SEFH", directory):
        return len(content)
    entries = (content[at : at + 8] for at in range(directory + 12, len(content) - 19, 12))
    # An entry has the four bytes that its block starts with, and how far back that lies.
    blocks = ((entry[:4], directory - int.from_bytes(entry[4:], "little")) for entry in entries)
    return min((start for kind, start in blocks if start > 0 and content.startswith(kind, start)), default=directory)


def with_end_marker(content: bytes) -> bytes:
    """A JPEG that lacks its end marker, cut where its pixels end. It raises ValueError unless they are all there.

    libjpeg decodes whatever follows a cut as if it were the picture, such as the zeros of an unfinished download. So
    the file is decoded with two different endings, and is complete if they change nothing.
    """
    data = _to_last_scan(content[: trailer_start(content)])
    noise = np.random.default_rng(0).integers(255, size=(8, 256), dtype=np.uint8)
    # The noise has each restart marker, since libjpeg would skip all of it in search of the next.
    other = b"".join(row.tobytes() + bytes([0xFF, 0xD0 + index]) for index, row in enumerate(noise)) + b"\x55" * 64
    if _digest(data + END) != _digest(data + other + END):
        raise ValueError("its end is missing")
    return data + END


def _digest(content: bytes) -> bytes:
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        return hashlib.sha256(image.tobytes()).digest()


def _to_last_scan(content: bytes) -> bytes:
    """Up to the end of the scan that gives the last component its last coefficient in full precision."""
    place, lacking = 2, set[tuple[int, int]]()
    while marker := _MARKER.search(content, place):
        kind, start = content[marker.end() - 1], marker.end() + 2
        place = start - 2 + max(2, int.from_bytes(content[start - 2 : start]))
        segment = content[start:place]
        if kind in _FRAMES:
            lacking = {(component, index) for component in segment[6:18:3] for index in range(64)}
        elif kind == _SCAN:
            first, last, approximation = segment[-3:]
            if not approximation & 15:
                lacking -= {(component, index) for component in segment[1:-3:2][:4] for index in range(first, last + 1)}
            following = _MARKER.search(content, place)
            end = following.start() if following else len(content)
            if not lacking:
                # The last bytes of the pixels may happen to look like the filler after them.
                if filler := _FILLER.search(content, place, end):
                    zeros = content.find(bytes(16), filler.start(), filler.end())
                    end = min(filler.start() + 8, zeros + 2 if zeros >= 0 else end)
                return content[:end].rstrip(b"\xff")
            if not following or content[following.end() - 1] not in _BETWEEN_SCANS:
                break
    raise ValueError("its end is missing")


def quantisation_steps(image: Image.Image) -> np.ndarray | None:
    """(2, 8, 8): the tables of a JPEG's first and last components, as stored. None for another format, or for inks."""
    if not isinstance(image, JpegImagePlugin.JpegImageFile) or image.mode == "CMYK":
        return None
    tables = [image.quantization.get(image.layer[index][3]) for index in (0, -1)]
    # A progressive file may define a table only after its first scan, where Pillow does not look.
    return None if None in tables else np.array(tables, np.int32).reshape(2, 8, 8)


def xmp_packets(segments: Iterable[bytes]) -> tuple[bytes, ...]:
    """From the APP1 segments: the standard packet, and the extended one that it names (XMP Part 3, 1.1.3.1)."""
    standard, extensions = [], defaultdict[bytes, dict[bytes, bytes]](dict)
    for segment in segments:
        if segment.startswith(_XMP):
            standard.append(segment.removeprefix(_XMP))
        elif segment.startswith(_EXTENSION):
            part = segment.removeprefix(_EXTENSION)
            extensions[part[:32]][part[36:40]] = part[40:]
    named = [guid for packet in standard for guid in re.findall(rb"HasExtendedXMP\W+([0-9A-Fa-f]{32})", packet)]
    # An extension that is named and absent is an empty packet, which counts as unreadable.
    return (
        *standard,
        *(b"".join(part for _, part in sorted(extensions[guid].items())) for guid in dict.fromkeys(named)),
    )


def _xmp_segments(packet: Packet) -> list[bytes]:
    if len(whole := packet.serialised()) <= MAX_SEGMENT:
        return [_XMP + whole]
    empty = len(packet.only([]).serialised())
    sizes = {name: len(packet.only([name]).serialised()) - empty for name in packet.properties}
    room, kept = MAX_SEGMENT - empty, set()
    for name in sorted(sizes, key=lambda name: (not name.startswith(_FIRST_PROPERTIES), sizes[name])):
        if sizes[name] <= room:
            room -= sizes[name]
            kept.add(name)
    standard = packet.only(name for name in sizes if name in kept)
    extended = packet.only(name for name in sizes if name not in kept).serialised(wrapped=False)
    guid = hashlib.md5(extended, usedforsecurity=False).hexdigest().upper()
    standard.properties["xmpNote:HasExtendedXMP"] = guid
    return [
        _XMP + standard.serialised(),
        *(
            _EXTENSION
            + guid.encode()
            + struct.pack(">II", len(extended), start)
            + extended[start : start + MAX_SEGMENT]
            for start in range(0, len(extended), MAX_SEGMENT)
        ),
    ]


def jpeg_file(samples: np.ndarray, metadata: Metadata, packet: Packet, comment: bytes) -> bytes:
    file = io.BytesIO()
    Image.fromarray(samples).save(
        file,
        "JPEG",
        quality=QUALITY,
        subsampling="4:4:4",
        icc_profile=metadata.icc,
        dpi=metadata.dpi if metadata.dpi and max(metadata.dpi) < 2**16 else (0, 0),
        exif=EXIF_PREFIX + metadata.exif if metadata.exif else b"",
        extra=b"".join(b"\xff\xe1" + struct.pack(">H", 2 + len(each)) + each for each in _xmp_segments(packet)),
        comment=comment,
    )
    return file.getvalue()
