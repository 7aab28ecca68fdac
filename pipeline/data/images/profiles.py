"""ICC profiles for colour spaces that a file gives in another way. Little CMS makes them."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

_D65, _C = (0.3127, 0.3290), (0.310, 0.316)
_BT_601 = (0.630, 0.340, 0.310, 0.595, 0.155, 0.070), _D65
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
PRIMARIES = {
    1: ((0.640, 0.330, 0.300, 0.600, 0.150, 0.060), _D65),
    4: ((0.67, 0.33, 0.21, 0.71, 0.14, 0.08), _C),
    5: ((0.64, 0.33, 0.29, 0.60, 0.15, 0.06), _D65),
    6: _BT_601,
    7: _BT_601,
    8: ((0.681, 0.319, 0.243, 0.692, 0.145, 0.049), _C),
    9: ((0.708, 0.292, 0.170, 0.797, 0.131, 0.046), _D65),
    11: (_P3, (0.314, 0.351)),
    12: (_P3, _D65),
    22: ((0.630, 0.340, 0.295, 0.605, 0.155, 0.077), _D65),
}
"""ITU-T H.273, table 2: x and y of red, green and blue, and of white."""
_UNSPECIFIED, _SRGB, PQ, HLG = 2, 13, 16, 18
_KNEE = 0.7
_HEADER = 128


def colour_space(primaries: int, transfer: int) -> tuple[int, int] | None:
    """A file's CICP numbers, or None where they mean sRGB, as a picture without any does."""
    numbers = (1 if primaries == _UNSPECIFIED else primaries, _SRGB if transfer == _UNSPECIFIED else transfer)
    return None if numbers == (1, _SRGB) else numbers


def cicp_profile(cicp: tuple[int, int], channels: int) -> bytes | None:
    """None for numbers that are not known here."""
    light = _light(cicp[1], np.linspace(0, 1, 1024))
    if light is None or cicp[0] not in PRIMARIES:
        return None
    primaries, white = PRIMARIES[cicp[0]]
    if channels == 1:
        return matrix_profile(None, white, light)
    return _with_tag(matrix_profile(primaries, white, light), b"cicp", b"cicp" + bytes([0, 0, 0, 0, *cicp, 0, 1]))


def matrix_profile(primaries: Sequence[float] | None, white: Sequence[float], light: np.ndarray | None) -> bytes:
    """Grey without primaries. `light` is a table over the signal, which is linear without one."""
    import imagecodecs

    options: dict[str, Any] = {"gamma": 1.0} if light is None else {"transferfunction": light.astype(np.float32)}
    if primaries is not None:
        options["primaries"] = np.insert(primaries, [2, 4, 6], 1.0).tolist()
    return _dated(imagecodecs.cms_profile("gray" if primaries is None else "rgb", whitepoint=[*white, 1.0], **options))


def srgb_profile() -> bytes:
    """For what was converted from CMYK or Lab."""
    import imagecodecs

    return _dated(imagecodecs.cms_profile("srgb"))


def is_matrix_profile(profile: bytes, channels: int) -> bool:
    """Whether it has tone curves, and for colour a matrix, rather than only lookup tables."""
    tags = profile[_HEADER + 4 :][: 12 * int.from_bytes(profile[_HEADER : _HEADER + 4])]
    space, needed = (b"GRAY", [b"kTRC"]) if channels == 1 else (b"RGB ", [b"rTRC", b"rXYZ"])
    return profile[16:20] == space and all(name in tags for name in needed)


def _light(transfer: int, signal: np.ndarray) -> np.ndarray | None:
    """Table 3 of H.273, inverted."""
    match transfer:
        case 1 | 6 | 14 | 15:
            return np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))
        case 4 | 5 | 8:
            return signal ** {4: 2.2, 5: 2.8, 8: 1.0}[transfer]
        case 13:
            return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
        case 16:
            root = signal ** (32 / 2523)
            nits = 10_000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        case 18:
            scene = np.where(
                signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
            )
            nits = 1000 * scene**1.2
        case _:
            return None
    # A profile's curve ends at white, which ITU-R BT.2408 puts at 203 cd/m². Brighter light is rolled off below it.
    over = (nits / 203 - _KNEE).clip(0)
    return nits / 203 - over + over / (1 + over / (1 - _KNEE))


def _dated(profile: bytes) -> bytes:
    """With a fixed date in place of the present, so that equal copies have equal bytes."""
    return profile[:24] + struct.pack(">6H", 2000, 1, 1, 0, 0, 0) + profile[36:]


def _with_tag(profile: bytes, name: bytes, data: bytes) -> bytes:
    count = int.from_bytes(profile[_HEADER : _HEADER + 4])
    table_end = _HEADER + 4 + 12 * count
    body = profile[table_end:] + bytes(-len(profile) % 4)
    entries = [(tag, start + 12, size) for tag, start, size in struct.iter_unpack(">4sII", profile[132:table_end])]
    entries.append((name, table_end + 12 + len(body), len(data)))
    table = b"".join(struct.pack(">4sII", *entry) for entry in entries)
    rest = profile[4:_HEADER] + struct.pack(">I", count + 1) + table + body + data
    return struct.pack(">I", 4 + len(rest)) + rest
