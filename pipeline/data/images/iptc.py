"""IPTC's Information Interchange Model (IIM), and the XMP properties that IPTC's Photo Metadata Standard maps it to."""

import codecs
import re
import struct
from collections import defaultdict
from contextlib import suppress

from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.metadata import text_of
from pipeline.data.images.xmp import Packet

PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
_PROPERTIES = {
    4: ("Iptc4xmpCore:IntellectualGenre", ""),
    5: ("dc:title", "Alt"),
    10: ("photoshop:Urgency", ""),
    12: ("Iptc4xmpCore:SubjectCode", "Bag"),
    15: ("photoshop:Category", ""),
    20: ("photoshop:SupplementalCategories", "Bag"),
    25: ("dc:subject", "Bag"),
    40: ("photoshop:Instructions", ""),
    55: ("photoshop:DateCreated", ""),
    62: ("xmp:CreateDate", ""),
    65: ("xmp:CreatorTool", ""),
    80: ("dc:creator", "Seq"),
    85: ("photoshop:AuthorsPosition", ""),
    90: ("photoshop:City", ""),
    92: ("Iptc4xmpCore:Location", ""),
    95: ("photoshop:State", ""),
    100: ("Iptc4xmpCore:CountryCode", ""),
    101: ("photoshop:Country", ""),
    103: ("photoshop:TransmissionReference", ""),
    105: ("photoshop:Headline", ""),
    110: ("photoshop:Credit", ""),
    115: ("photoshop:Source", ""),
    116: ("dc:rights", "Alt"),
    120: ("dc:description", "Alt"),
    122: ("photoshop:CaptionWriter", ""),
}
"""By their number in the application record: the property, and its kind of array."""
_TIME_OF_DATE = {55: 60, 62: 63}
_CHARACTER_SET, _VERSIONS = (1, 90), [(1, 0), (1, 20), (1, 22), (2, 0)]
# ISO 2022 designates the upper half of each part of ISO 8859 by a letter.
_ISO_8859 = dict(zip(b"BCDLGFHMVYbf", (2, 3, 4, 5, 6, 7, 8, 9, 10, 13, 15, 16), strict=True))
_IPTC_RESOURCE, _PATH_RESOURCES, _THUMBNAIL_RESOURCES = 0x0404, range(2000, 2998), (0x0409, 0x040C)
_CUT_BYTES = 60
"""Writers cut a keyword at 64 bytes, so one this long may be the start of another."""


def from_photoshop(resources: bytes) -> tuple[bytes, set[LeftOut]]:
    """The IIM datasets among Photoshop's image resources."""
    found, left_out, place = b"", set(), 0
    while place + 12 <= len(resources) and resources[place : place + 4].isalnum():
        kind, name_length = struct.unpack_from(">HB", resources, place + 4)
        start = place + 10 + (name_length + 2) // 2 * 2
        length = int.from_bytes(resources[start - 4 : start])
        if kind == _IPTC_RESOURCE and not found:
            found = resources[start : start + length]
        if kind in _PATH_RESOURCES:
            left_out.add(LeftOut.PHOTOSHOP)
        if kind in _THUMBNAIL_RESOURCES:
            left_out.add(LeftOut.PREVIEW)
        place = start + length + length % 2
    return found, left_out


def add_iptc(packet: Packet, content: bytes) -> set[LeftOut]:
    """Give the packet the fields that it does not state itself, and the keywords that it lacks."""
    datasets, whole = _datasets(content)
    left_out = set() if whole else {LeftOut.BROKEN_IPTC}
    declared = b"".join(datasets.pop(_CHARACTER_SET, []))
    texts = {
        key: [text for each in values if (text := _decoded(each, declared).strip("\0 "))]
        for key, values in datasets.items()
        if key not in _VERSIONS
    }
    for number, (name, kind) in _PROPERTIES.items():
        values = texts.pop((2, number), [])
        if values and number in _TIME_OF_DATE:
            values = [_date(values[0], "".join(texts.pop((2, _TIME_OF_DATE[number]), [])))]
        if number == 12:
            # A subject reference is provider:number:names, and XMP keeps the number.
            values = [value.split(":")[1] if ":" in value else value for value in values]
        if values and name == "dc:subject" and packet.states(name):
            _add_keywords(packet, values)
        elif values and not packet.states(name):
            if kind:
                packet.set_array(name, kind, ["\n".join(values)] if kind == "Alt" else values)
            else:
                packet.properties[name] = "; ".join(values)
    return left_out | ({LeftOut.IPTC} if any(texts.values()) else set())


def _add_keywords(packet: Packet, keywords: list[str]) -> None:
    items = packet.items("dc:subject")
    known = [(item.text or "").strip() for item in items] or [packet.text("dc:subject")]
    starts = {each.encode()[:_CUT_BYTES] for each in known}
    if others := [each for each in dict.fromkeys(keywords) if each.encode()[:_CUT_BYTES] not in starts]:
        packet.set_array("dc:subject", "Bag", [*(items or known), *others])


def _datasets(content: bytes) -> tuple[dict[tuple[int, int], list[bytes]], bool]:
    """The values by record and number, and whether all of the content could be read."""
    found, place = defaultdict(list), 0
    while place + 5 <= len(content) and content[place] == 0x1C:
        record, number, length = struct.unpack_from(">BBH", content, place + 1)
        start = place + 5
        if length >= 0x8000:
            start += length - 0x8000
            length = int.from_bytes(content[place + 5 : start])
        if start + length > len(content):
            break
        found[record, number].append(content[start : start + length])
        place = start + length
    # Padding may follow, or the five bytes that start a dataset and say nothing.
    return found, len(content[place:].rstrip(b"\0")) <= 5


def _decoded(value: bytes, declared: bytes) -> str:
    if b"\x1b$" in declared and b"\x1b" in value:
        return value.decode("iso2022_jp", "replace")
    if (upper_half := re.search(rb"\x1b[-./](.)", declared)) and (part := _ISO_8859.get(upper_half[1][0])):
        return value.decode(f"iso8859_{part}", "replace")
    # Writers cut a value at its limit in bytes, even within a letter.
    with suppress(UnicodeDecodeError):
        if not (text := codecs.utf_8_decode(value, "strict", False)[0]).isascii():
            return text
    return text_of(value)


def _date(date: str, time: str) -> str:
    """CCYYMMDD and HHMMSS±HHMM in ISO 8601. An unknown month or day is 00 in the one, and absent in the other."""
    if not (parts := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", date)):
        return date
    day = re.sub(r"-00.*", "", "-".join(parts.groups()))
    if len(day) < 10 or not (clock := re.fullmatch(r"(\d\d)(\d\d)(\d\d)(?:([-+]\d\d)(\d\d))?", time)):
        return day
    return f"{day}T{clock[1]}:{clock[2]}:{clock[3]}" + (f"{clock[4]}:{clock[5]}" if clock[4] else "")
