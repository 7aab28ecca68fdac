"""The boxes that JPEG 2000, JPEG XL and AVIF files are made of (ISO/IEC 14496-12)."""

import struct
from collections.abc import Iterator

Content = bytes | memoryview


def boxes(content: Content) -> Iterator[tuple[bytes, memoryview]]:
    """The type and the data of each, without a copy."""
    view, place = memoryview(content), 0
    while place + 8 <= len(view):
        (length, kind), header = struct.unpack_from(">I4s", view, place), 8
        if length == 1:
            length, header = int.from_bytes(view[place + 8 : place + 16]), 16
        length = length or len(view) - place
        if length < header:
            return
        yield kind, view[place + header : place + length]
        place += length


def first_box(content: Content, *path: bytes) -> memoryview:
    """The data of a box within boxes. It is empty where there is none."""
    view = memoryview(content)
    for wanted in path:
        view = next((data for kind, data in boxes(view) if kind == wanted), view[:0])
    return view


def box_header(kind: bytes, length: int) -> bytes:
    return struct.pack(">I4s", length + 8, kind) if length < 2**32 - 8 else struct.pack(">I4sQ", 1, kind, length + 16)


def box(kind: bytes, *parts: Content) -> bytes:
    return b"".join([box_header(kind, sum(map(len, parts))), *parts])
