"""Turning and enlarging the regions in XMP, such as faces, along with their picture.

The Metadata Working Group, Microsoft, ACDSee and IPTC each have a schema. All place a region in the stored pixels.
"""

import math
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pipeline.data.images.xmp import Packet

_SCHEMAS = ("mwg-rs:Regions", "MP:RegionInfo", "acdsee-rs:Regions", "Iptc4xmpExt:ImageRegion")


class Turn(NamedTuple):
    orientation: int
    width: float = 1.0
    height: float = 1.0
    """Of the stored picture, in the unit of the coordinates."""
    scale: float = 1.0

    def size(self, width: float, height: float) -> tuple[float, float]:
        width, height = (height, width) if self.orientation >= 5 else (width, height)
        return width * self.scale, height * self.scale

    def corner(self, x: float, y: float, width: float = 0.0, height: float = 0.0) -> tuple[float, float]:
        """The new top left corner of a rectangle, or the new place of a point."""
        x = self.width - x - width if self.orientation in (2, 3, 7, 8) else x
        y = self.height - y - height if self.orientation in (3, 4, 6, 7) else y
        return self.size(x, y)


def move_regions(packet: Packet, in_pixels: Turn) -> None:
    relative = Turn(in_pixels.orientation)
    for regions in map(packet.properties.get, _SCHEMAS):
        if not isinstance(regions, ET.Element):
            continue
        boundaries = {
            each
            for boundary in regions.iter("Iptc4xmpExt:RegionBoundary")
            if any(_field(each, "Iptc4xmpExt:rbUnit") == "pixel" for each in boundary.iter())
            for each in boundary.iter()
        }
        for element in regions.iter():
            pixels = element in boundaries or _field(element, "stArea:unit") == "pixel"
            # A region whose coordinates are no numbers marks nothing, before or after.
            with suppress(ValueError):
                _move(element, in_pixels if pixels else relative, in_pixels)


def _move(element: ET.Element, turn: Turn, in_pixels: Turn) -> None:
    for prefix in ("", "acdsee-"):
        # An area is given by its centre.
        if centre := _numbers(element, names := (f"{prefix}stArea:x", f"{prefix}stArea:y")):
            _put(element, names, turn.corner(*centre))
        if size := _numbers(element, names := (f"{prefix}stArea:w", f"{prefix}stArea:h")):
            _put(element, names, turn.size(*size))
        if size := _numbers(element, names := (f"{prefix}stDim:w", f"{prefix}stDim:h")):
            _put(element, names, in_pixels.size(*size))
    if rectangle := _field(element, "MPReg:Rectangle"):
        x, y, width, height = map(float, rectangle.split(","))
        moved = (*turn.corner(x, y, width, height), *turn.size(width, height))
        _set(element, "MPReg:Rectangle", ", ".join(map(_decimal, moved)))
    if size := _numbers(element, names := ("Iptc4xmpExt:rbW", "Iptc4xmpExt:rbH")):
        _put(element, names, turn.size(*size))
    if place := _numbers(element, names := ("Iptc4xmpExt:rbX", "Iptc4xmpExt:rbY")):
        _put(element, names, turn.corner(*place, *size))
    if radius := _numbers(element, ["Iptc4xmpExt:rbRx"]):
        # A relative radius is a share of the width.
        aspect = in_pixels.width / in_pixels.height if turn is not in_pixels and turn.orientation >= 5 else 1
        _put(element, ["Iptc4xmpExt:rbRx"], [radius[0] * aspect * turn.scale])


def _field(element: ET.Element, name: str) -> str:
    """A structure's field is an attribute or a child."""
    return (element.get(name) or next((child.text or "" for child in element if child.tag == name), "")).strip()


def _set(element: ET.Element, name: str, text: str) -> None:
    if name in element.attrib:
        element.set(name, text)
    for child in element:
        if child.tag == name:
            child.text = text


def _numbers(element: ET.Element, names: Sequence[str]) -> list[float]:
    """All of them, or none."""
    numbers = [float(_field(element, name) or "nan") for name in names]
    return numbers if all(map(math.isfinite, numbers)) else []


def _put(element: ET.Element, names: Sequence[str], numbers: Sequence[float]) -> None:
    for name, number in zip(names, numbers, strict=True):
        _set(element, name, _decimal(number))


def _decimal(number: float) -> str:
    return f"{number:.8f}".rstrip("0").rstrip(".")
