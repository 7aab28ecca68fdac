"""Writing a PNG quickly, in 8 or 16 bits and with any chunks.

Pillow writes no 16-bit colour, and libpng's wrapper no metadata. libpng also tries five filters on each row, and zlib
searches hard for repeats, which a photograph does not have. One filter and libdeflate take an eighth of that time.
"""

import struct
import zlib
from collections.abc import Iterable

import numpy as np

DEFLATE_LEVEL = 2
_QUICK_LEVEL, _MOST_QUICK_EXCESS = 1, 1.04
"""That level takes a third less time, but misses the short repeats of a grey or toned picture in colour."""
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_AVERAGE_FILTER = 3
_STRIP_BYTES, _CHUNK_BYTES = 2**18, 2**24
_DRAWING_RATIO = 12
"""A picture that shrinks this many times is a drawing or a document. libpng is quick on those, and does far better."""


def png_file(samples: np.ndarray, chunks: Iterable[tuple[bytes, bytes]]) -> bytes:
    """`samples` is (H, W) or (H, W, C), of uint8 or uint16. The chunks, as kind and data, go before the pixels."""
    import imagecodecs

    others = [part for kind, data in chunks for part in _chunk(kind, data)]
    height, width, channels = np.atleast_3d(samples).shape
    deflated = _deflated(samples)
    if len(deflated) * _DRAWING_RATIO < samples.nbytes:
        plain = imagecodecs.png_encode(samples)
        end_of_header = plain.index(b"IHDR") + 21
        return b"".join([plain[:end_of_header], *others, memoryview(plain)[end_of_header:]])
    header = struct.pack(">IIBBBBB", width, height, 8 * samples.itemsize, _COLOUR_TYPES[channels], 0, 0, 0)
    pieces = (deflated[start : start + _CHUNK_BYTES] for start in range(0, len(deflated), _CHUNK_BYTES))
    pixels = [part for piece in pieces for part in _chunk(b"IDAT", piece)]
    return b"".join([_SIGNATURE, *_chunk(b"IHDR", header), *others, *pixels, *_chunk(b"IEND", b"")])


def _deflated(samples: np.ndarray) -> memoryview:
    """At the quick level, if a trial on one row in 64 shows that it loses little."""
    from imagecodecs import deflate_encode

    rows = _filtered(samples)
    quick, usual = (len(deflate_encode(rows[::64].copy(), level)) for level in (_QUICK_LEVEL, DEFLATE_LEVEL))
    level = _QUICK_LEVEL if quick <= _MOST_QUICK_EXCESS * usual else DEFLATE_LEVEL
    return memoryview(deflate_encode(rows, level, out=_room(samples)))


def _chunk(kind: bytes, data: bytes | memoryview) -> tuple[bytes | memoryview, ...]:
    return struct.pack(">I", len(data)), kind, data, struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))


def _room(samples: np.ndarray) -> np.ndarray:
    """More than the deflated rows can take. Pages that are never written take no memory."""
    return np.empty(int(1.01 * (samples.nbytes + len(samples))) + 1024, np.uint8)


def _filtered(samples: np.ndarray) -> np.ndarray:
    """Each row as its filter's number, and then each byte less the mean of those to its left and above it."""
    length, step = samples[0].nbytes, samples[0].nbytes // samples.shape[1]
    rows, count = np.empty((len(samples), 1 + length), np.uint8), max(1, _STRIP_BYTES // length)
    rows[:, 0] = _AVERAGE_FILTER
    strip = np.zeros((1 + count, step + length), np.uint8)
    for top in range(0, len(samples), count):
        some = samples[top : top + count].astype(samples.dtype.newbyteorder(">"), order="C", copy=False)
        strip[0] = strip[-1]
        strip[1 : 1 + len(some), step:] = some.reshape(len(some), -1).view(np.uint8)
        own, left, above = strip[1:, step:], strip[1:, :-step], strip[:-1, step:]
        # The mean of two bytes, rounded down, without overflow.
        rows[top : top + count, 1:] = (own - (left & above) - ((left ^ above) >> 1))[: len(some)]
    return rows
