"""The metadata in a PNG's chunks."""

import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipeline.data.images.iptc import PHOTOSHOP_PREFIX, from_photoshop
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.metadata import EXIF_PREFIX, Metadata, text_of
from pipeline.data.images.profiles import PRIMARIES, colour_space
from pipeline.data.images.xmp import MAX_BYTES, Packet

_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_KEPT = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI", b"pHYs", *_TEXTS)
_READ_ELSEWHERE = (b"tRNS", b"iCCP", b"eXIf", b"acTL", b"fcTL", b"fdAT")
_HINTS = (b"bKGD", b"sBIT", b"hIST", b"sPLT", b"tIME", b"iDOT")
"""These tell how the old pixels were stored, or how to show them on a poor display."""
_XMP = b"XML:com.adobe.xmp"
# ImageMagick and ExifTool store other formats' metadata as hexadecimal text.
_RAW_XMP, _RAW_IPTC = b"Raw profile type xmp", (b"Raw profile type iptc", b"Raw profile type 8bim")
_RAW_EXIF = (b"Raw profile type exif", b"Raw profile type APP1")
_REWRITTEN = (_XMP, _RAW_XMP, *_RAW_EXIF)
_PROPERTIES = {
    b"Title": ("dc:title", "Alt"),
    b"Author": ("dc:creator", "Seq"),
    b"Description": ("dc:description", "Alt"),
    b"Copyright": ("dc:rights", "Alt"),
    b"Comment": ("exif:UserComment", "Alt"),
    b"Software": ("xmp:CreatorTool", ""),
}
_INCHES_A_METRE = 1 / 0.0254
_SRGB_GAMMA = 45_455


def _chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The type and the data of each, but for the pixels."""
    place = 8
    while place + 12 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, place)
        if kind not in (b"IDAT", b"fdAT"):
            yield kind, content[place + 8 : place + 8 + length]
        place = len(content) if kind == b"IEND" else place + length + 12


def _keyword(kind: bytes, data: bytes) -> bytes:
    return data[:80].partition(b"\0")[0] if kind in _TEXTS else b""


def _text(kind: bytes, data: bytes) -> bytes:
    """Empty where it cannot be read."""
    text = data.partition(b"\0")[2]
    if kind == b"tEXt":
        return text
    compressed, text = (True, text[1:]) if kind == b"zTXt" else (text[:1] == b"\1", text[2:].split(b"\0", 2)[-1])
    with suppress(zlib.error):
        return zlib.decompressobj().decompress(text, MAX_BYTES) if compressed else text
    return b""


def _raw_profile(text: bytes) -> bytes:
    """Two lines of name and length precede the digits. What is no such profile is passed on, to be found unreadable."""
    with suppress(ValueError, IndexError):
        return bytes.fromhex(b"".join(text.lstrip().split(b"\n", 2)[2].split()).decode())
    return text or b"?"


def exif_in_text(info: Mapping[Any, Any]) -> bytes:
    """Among the texts that Pillow has found. Empty where there is none."""
    text = next((info[keyword] for keyword in map(bytes.decode, _RAW_EXIF) if keyword in info), "")
    return _raw_profile(text.encode()).removeprefix(EXIF_PREFIX) if text else b""


def with_png_chunks(metadata: Metadata, content: bytes) -> Metadata:
    chunks = list(_chunks(content))
    texts = {_keyword(*chunk): chunk for chunk in chunks}
    xmp = [_text(*texts[_XMP])] if _XMP in texts else []
    xmp += [_raw_profile(_text(*texts[_RAW_XMP]))] if _RAW_XMP in texts else []
    iptc, left_out = b"", set[LeftOut]()
    for profile in (_raw_profile(_text(*texts[keyword])) for keyword in _RAW_IPTC if keyword in texts):
        profile = profile.removeprefix(PHOTOSHOP_PREFIX)
        found, lost = from_photoshop(profile) if profile.startswith(b"8BIM") else (profile, set())
        iptc, left_out = iptc or found, left_out | lost
    unknown = {kind for kind, _ in chunks if kind[:1].islower()}.difference(_KEPT, _READ_ELSEWHERE, _HINTS)
    left_out |= {LeftOut.CREDENTIALS if kind == b"caBX" else LeftOut.PRIVATE for kind in unknown}
    cicp = dict(chunks).get(b"cICP", b"")
    return replace(
        metadata.lacking(*left_out),
        xmp=tuple(xmp),
        iptc=iptc,
        cicp=colour_space(cicp[0], cicp[1]) if len(cicp) == 4 else None,
        chunks=tuple(chunk for chunk in chunks if chunk[0] in _KEPT and _keyword(*chunk) not in _REWRITTEN),
    )


def add_png_texts(packet: Packet, metadata: Metadata) -> set[LeftOut]:
    """For a copy that is no PNG: the texts that XMP has a property for go there. The other chunks are left out."""
    left_out, by_kind = set(), dict(metadata.chunks)
    for kind, data in metadata.chunks:
        if (keyword := _keyword(kind, data)) in (b"", b"Restored", *_RAW_IPTC):
            continue
        name, array = _PROPERTIES.get(keyword.capitalize(), ("", ""))
        if not name or packet.states(name):
            left_out.add(LeftOut.TEXTS)
        elif array:
            packet.set_array(name, array, [text_of(_text(kind, data))])
        else:
            packet.properties[name] = text_of(_text(kind, data))
    if b"mDCV" in by_kind or b"cLLI" in by_kind:
        left_out.add(LeftOut.MASTERING)
    if not (metadata.icc or b"sRGB" in by_kind or b"cICP" in by_kind or _is_like_srgb(by_kind)):
        left_out.add(LeftOut.PROFILE)
    return left_out


def _is_like_srgb(chunks: dict[bytes, bytes]) -> bool:
    primaries, white = PRIMARIES[1]
    of_srgb: dict[bytes, list[float]] = {b"gAMA": [_SRGB_GAMMA], b"cHRM": [1e5 * each for each in (*white, *primaries)]}
    for kind, expected in of_srgb.items():
        stated = (int.from_bytes(chunks[kind][4 * index :][:4]) for index in range(len(expected)))
        if kind in chunks and any(abs(one - other) > 500 for one, other in zip(stated, expected, strict=True)):
            return False
    return True


def png_chunks(metadata: Metadata, xmp: bytes, record: str) -> list[tuple[bytes, bytes]]:
    """For a copy."""
    replaced = {b"sRGB": metadata.icc, b"pHYs": metadata.dpi}
    chunks = [(kind, data) for kind, data in metadata.chunks if not replaced.get(kind)]
    if metadata.cicp and b"cICP" not in dict(chunks):
        # The samples are RGB, over their full range.
        chunks.append((b"cICP", bytes([*metadata.cicp, 0, 1])))
    if comment := metadata.comment.replace(b"\0", b""):
        chunks.append((b"iTXt", b"Comment\0\0\0\0\0" + text_of(comment).encode()))
    if metadata.icc:
        chunks.append((b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.icc)))
    if metadata.dpi:
        counts = (min(round(each * _INCHES_A_METRE), 2**31 - 1) for each in metadata.dpi)
        chunks.append((b"pHYs", struct.pack(">IIB", *counts, 1)))
    if metadata.exif:
        chunks.append((b"eXIf", metadata.exif))
    return [*chunks, (b"iTXt", _XMP + b"\0\0\0\0\0" + xmp), (b"tEXt", b"Restored\0" + record.encode("ascii"))]
