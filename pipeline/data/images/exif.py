"""EXIF, from its TIFF header on, changed in place.

Pillow would write it anew, which turns text beyond ASCII into question marks, and breaks the offsets in maker notes.
"""

import struct
from collections.abc import Collection, Mapping
from typing import NamedTuple

from PIL.ExifTags import IFD, Base

ASCII, _SHORT, _LONG, _RATIONAL = 2, 3, 4, 5
_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 18: 8}
_NUMBERS = {_SHORT: "H", _LONG: "I", _RATIONAL: "I", 13: "I", 16: "Q", 18: "Q"}
_MOST_BYTES = 2**24
"""Of a directory's values together. Each of them may claim the whole file."""
_UNITS_AN_INCH = {2: 1.0, 3: 2.54}
POINTERS = (IFD.Exif, IFD.GPSInfo)


class Field(NamedTuple):
    kind: int
    length: int
    value: bytes
    entry: int
    start: int
    """The places of its entry and of its value."""


def byte_order(exif: bytes) -> str:
    return "<" if exif.startswith(b"II") else ">"


def _read(exif: bytes, code: str, place: int) -> int:
    """0 past the end."""
    code = byte_order(exif) + code
    return struct.unpack_from(code, exif, place)[0] if place + struct.calcsize(code) <= len(exif) else 0


def directory(exif: bytes, place: int) -> dict[int, Field]:
    """Broken EXIF is common, so a field that cannot be read is passed over."""
    counter, word, width = ("Q", "Q", 8) if _read(exif, "H", 2) == 43 else ("H", "I", 4)
    found, left, first = {}, _MOST_BYTES, place + struct.calcsize(counter)
    for entry in range(first, len(exif), 4 + 2 * width)[: min(_read(exif, counter, place), 2**16) if place else 0]:
        kind, length = _read(exif, "H", entry + 2), _read(exif, word, entry + 4)
        size, rank = _SIZES.get(kind, 0) * length, entry + 4 + width
        start = rank if size <= width else _read(exif, word, rank)
        if 0 < size <= min(left, len(exif) - start) and rank + width <= len(exif):
            found[_read(exif, "H", entry)] = Field(kind, length, exif[start : start + size], entry, start)
            left -= size
    return found


def number(exif: bytes, field: Field | None) -> int:
    """A fraction's numerator, and 0 for what is no number."""
    return _read(exif, _NUMBERS[field.kind], field.start) if field and field.kind in _NUMBERS else 0


def main_fields(exif: bytes) -> dict[int, Field]:
    return directory(exif, _read(exif, "I", 4)) if exif.startswith((b"II*\0", b"MM\0*")) else {}


def resolution(exif: bytes) -> tuple[float, float] | None:
    """Across and down, in pixels an inch."""
    fields, values = main_fields(exif), []
    unit = _UNITS_AN_INCH.get(number(exif, fields.get(Base.ResolutionUnit)) or 2, 0)
    for field in map(fields.get, (Base.XResolution, Base.YResolution)):
        below = _read(exif, "I", field.start + 4) if field and field.kind == _RATIONAL else 1
        values.append(below and unit * number(exif, field) / below)
    return (values[0], values[1]) if all(values) else None


def orientation_of(exif: bytes) -> int:
    return number(exif, main_fields(exif).get(Base.Orientation))


def _link(exif: bytes) -> int:
    """The place of the offset of the second directory, which is the thumbnail's."""
    return (first := _read(exif, "I", 4)) + 2 + 12 * _read(exif, "H", first)


def has_thumbnail(exif: bytes) -> bool:
    return bool(directory(exif, _read(exif, "I", _link(exif))))


def with_unique_id(exif: bytes, digits: str) -> bytes:
    """With as many of these 32 digits as there is room for in place of its ImageUniqueID, if it has one."""
    changed, main = bytearray(exif), main_fields(exif)
    for fields in (main, directory(exif, number(exif, main.get(IFD.Exif)))):
        if field := fields.get(Base.ImageUniqueID):
            size = len(field.value)
            changed[field.start : field.start + size] = digits.encode()[: size - 1].ljust(size, b"\0")
    return bytes(changed)


def reshaped(exif: bytes, transposed: bool, scale: float) -> bytes | None:
    """For the picture once it is upright, or enlarged. The thumbnail, which shows the original, is unlinked."""
    if not (fields := main_fields(exif)):
        return None
    changed, inner = bytearray(exif), directory(exif, number(exif, fields.get(IFD.Exif)))

    def put(field: Field | None, value: float) -> None:
        if field and field.kind in _NUMBERS:
            code = byte_order(exif) + _NUMBERS[field.kind]
            struct.pack_into(code, changed, field.start, min(round(value), 256 ** struct.calcsize(code) - 1))

    put(fields.get(Base.Orientation), 1)
    for one, other in (
        map(fields.get, (Base.XResolution, Base.YResolution)),
        map(fields.get, (Base.ImageWidth, Base.ImageLength)),
        map(inner.get, (Base.ExifImageWidth, Base.ExifImageHeight)),
    ):
        for field in (one, other):
            put(field, scale * number(exif, field))
        if transposed and one and other:
            left, right = (slice(each.entry + 2, each.entry + 12) for each in (one, other))
            changed[left], changed[right] = changed[right], changed[left]
    link = _link(exif)
    changed[link : link + 4] = bytes(len(changed[link : link + 4]))
    return bytes(changed)


def moved(exif: bytes, by: int) -> bytes:
    """The EXIF block with the offsets of its sub-IFDs shifted, so that it can lie this far into a TIFF file."""
    changed, main = bytearray(exif), main_fields(exif)
    inner = [directory(exif, number(exif, main.get(tag))) for tag in POINTERS]
    inner.append(directory(exif, number(exif, inner[0].get(IFD.Interop))))
    for tag, field in (pair for each in inner for pair in each.items()):
        if len(field.value) > 4 or tag == IFD.Interop:
            place = (by + _read(exif, "I", field.entry + 8)) % 2**32
            struct.pack_into(byte_order(exif) + "I", changed, field.entry + 8, place)
    return bytes(changed)


def of_tiff_page(content: bytes, fields: Mapping[int, Field], tags: Collection[int]) -> bytes | None:
    """These tags among the fields of a page in a TIFF file, with its EXIF and GPS directories."""
    order = byte_order(content)
    exif = bytearray(content[:2] + struct.pack(order + "HI", 42, 0))

    def append(own: Mapping[int, Field]) -> bytes:
        """Append an IFD to the block, and return its offset as packed bytes."""
        entries = []
        for tag, field in sorted(own.items()):
            value = field.value
            if len(value) > 4:
                value = struct.pack(order + "I", len(exif))
                exif.extend(field.value + bytes(len(field.value) % 2))
            entries.append(struct.pack(order + "HHI4s", tag, field.kind, field.length, value))
        start = struct.pack(order + "I", len(exif))
        exif.extend(b"".join([struct.pack(order + "H", len(entries)), *entries, bytes(4)]))
        return start

    kept = {tag: field for tag, field in fields.items() if tag in tags}
    for tag in POINTERS:
        inner = directory(content, number(content, fields.get(tag)))
        inner.pop(IFD.Interop, None)
        kept |= {tag: Field(_LONG, 1, append(inner), 0, 0)} if inner else {}
    exif[4:8] = append(kept)
    return bytes(exif) if kept else None
