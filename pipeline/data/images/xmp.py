"""An XMP packet (ISO 16684-1) as its properties, which can be merged, changed and written as well-formed XML."""

import re
import xml.etree.ElementTree as ET
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Self
from xml.parsers import expat

MAX_BYTES, MAX_ELEMENTS, MAX_DEPTH = 2**25, 500_000, 64
NAMESPACES = {
    "xml": "http://www.w3.org/XML/1998/namespace",
    "x": "adobe:ns:meta/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpMM": "http://ns.adobe.com/xap/1.0/mm/",
    "xmpNote": "http://ns.adobe.com/xmp/note/",
    "stRef": "http://ns.adobe.com/xap/1.0/sType/ResourceRef#",
    "stEvt": "http://ns.adobe.com/xap/1.0/sType/ResourceEvent#",
    "stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "MP": "http://ns.microsoft.com/photo/1.2/",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
    "acdsee-rs": "http://ns.acdsee.com/regions/",
    "acdsee-stArea": "http://ns.acdsee.com/sType/Area#",
    "acdsee-stDim": "http://ns.acdsee.com/sType/Dimensions#",
    "hdrgm": "http://ns.adobe.com/hdr-gain-map/1.0/",
    "Container": "http://ns.google.com/photos/1.0/container/",
    "GCamera": "http://ns.google.com/photos/1.0/camera/",
    "scorepipe": "urn:scorepipe:1/",
}
"""The names in a `Packet` have these prefixes, whichever the file used."""
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_CONTROL_REFERENCE = re.compile(r"&#(?:x0*(?:[0-8bcef]|1[0-9a-f])|0*(?:[0-8]|1[124-9]|2\d|3[01]));", re.IGNORECASE)
_STRAY_BYTES = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)}
_SYNTAX = ("xml:lang", "rdf:parseType")
_LISTS = ("xmpMM:History", "scorepipe:Restored")
_START, _END = '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>', '<?xpacket end="w"?>'

Value = str | ET.Element
"""A property that is an attribute, or one that is an element."""


class BadXmp(Exception):
    """It is not well-formed, is no RDF, has a DTD, or is past a limit."""


@dataclass
class Packet:
    properties: dict[str, Value] = field(default_factory=dict)
    prefixes: dict[str, str] = field(default_factory=lambda: {uri: prefix for prefix, uri in NAMESPACES.items()})
    """By namespace."""

    def merge(self, content: bytes) -> None:
        """Add the properties of a packet. Those that are here win, but lists of keywords and of events are joined."""
        found: dict[str, Value] = {}
        for description in _rdf(content, self.prefixes):
            for name, text in description.items():
                if ":" in name and not name.startswith(("rdf:", "xml:")):
                    found.setdefault(name, text)
            for element in description:
                element.tail = None
                if element.tag not in found or _words(element):
                    found[element.tag] = element
        for name, value in found.items():
            self._merge(name, value)

    def _merge(self, name: str, value: Value) -> None:
        if not self.states(name):
            self.properties[name] = value
            return
        own = self.properties[name]
        if isinstance(own, str) or isinstance(value, str) or not len(own) == len(value) == 1:
            return
        kind = own[0].tag
        if kind == value[0].tag and (kind in ("rdf:Bag", "rdf:Alt") or name in _LISTS):
            key = (lambda item: item.get("xml:lang")) if kind == "rdf:Alt" else _words
            known = set(map(key, own[0]))
            others = [item for item in value[0] if key(item) not in known]
            own[0][:] = [*others, *own[0]] if name in _LISTS else [*own[0], *others]

    def states(self, name: str) -> bool:
        """Programs write empty captions, which must not hide one that is found elsewhere."""
        value = self.properties.get(name, "")
        return bool(value.strip() if isinstance(value, str) else _words(value))

    def text(self, name: str) -> str:
        """Of a simple property. It is empty where there is none."""
        value = self.properties.get(name, "")
        return (value if isinstance(value, str) else value.text or value.get("rdf:resource", "")).strip()

    def items(self, name: str) -> list[ET.Element]:
        value = self.properties.get(name)
        return list(value[0]) if isinstance(value, ET.Element) and len(value) else []

    def set_array(self, name: str, kind: str, items: Iterable[Value]) -> None:
        """`kind` is Seq, Bag or Alt."""
        self.properties[name] = element = ET.Element(name)
        array = ET.SubElement(element, f"rdf:{kind}")
        for item in items:
            if isinstance(item, str):
                ET.SubElement(array, "rdf:li", {"xml:lang": "x-default"} if kind == "Alt" else {}).text = item
            else:
                array.append(item)

    def only(self, names: Iterable[str]) -> Self:
        return type(self)({name: self.properties[name] for name in names}, self.prefixes)

    def serialised(self, wrapped: bool = True) -> bytes:
        root = ET.Element("x:xmpmeta", {"xmlns:x": NAMESPACES["x"]})
        rdf = ET.SubElement(root, "rdf:RDF", {"xmlns:rdf": NAMESPACES["rdf"]})
        description = ET.SubElement(rdf, "rdf:Description", {"rdf:about": ""})
        description.extend([value for value in self.properties.values() if not isinstance(value, str)])
        simple = {name: value for name, value in self.properties.items() if isinstance(value, str)}
        names = {name for each in description.iter() for name in (each.tag, *each.attrib)}.union(simple)
        used = {name.partition(":")[0] for name in names if ":" in name} - {"xml", "x", "rdf"}
        description.attrib |= {f"xmlns:{prefix}": uri for uri, prefix in self.prefixes.items() if prefix in used}
        description.attrib |= simple
        # A parser would read a bare carriage return as a line feed.
        text = _NOT_XML.sub("\ufffd", ET.tostring(root, "unicode")).replace("\r", "&#13;")
        return (_START + text + _END if wrapped else text).encode()


def structure(name: str, fields: Mapping[str, str]) -> ET.Element:
    element = ET.Element(name, {"rdf:parseType": "Resource"})
    for key, value in fields.items():
        if value:
            ET.SubElement(element, key).text = value
    return element


def _words(element: ET.Element) -> frozenset[tuple[str, str]]:
    """What an element states, whether its fields are attributes or elements."""
    pairs = (pair for each in element.iter() for pair in [(each.tag, each.text or ""), *each.items()])
    return frozenset((key, text.strip()) for key, text in pairs if text.strip() and key not in _SYNTAX)


def _decoded(content: bytes) -> str:
    """XMP may be in UTF-8, 16 or 32. Padding and control characters are common, and no reason to lose a caption."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if content.startswith(("\ufeff".encode(encoding), "<".encode(encoding))):
            text = content.decode(encoding, "replace")
            break
    else:
        # Some programs put a field in Windows-1252 into a packet whose other fields are sound.
        text = content.rstrip(b"\0\xff").decode(errors="surrogateescape").translate(_STRAY_BYTES)
    return _NOT_XML.sub(" ", _CONTROL_REFERENCE.sub(" ", text[max(0, text.find("<")) :]))


def _rdf(content: bytes, prefixes: dict[str, str]) -> ET.Element:
    """The rdf:RDF element. New namespaces are added to `prefixes`, each under its own prefix unless that is taken."""
    if len(content) > MAX_BYTES:
        raise BadXmp
    builder, parser = ET.TreeBuilder(), expat.ParserCreate(namespace_separator="\x01")
    taken, numbers, elements, depth = set(prefixes.values()), count(1), count(1), 0
    closed: list[ET.Element] = []

    def declare(prefix: str | None, uri: str | None) -> None:
        if uri and uri not in prefixes:
            while not prefix or prefix in taken:
                prefix = f"ns{next(numbers)}"
            prefixes[uri] = prefix
            taken.add(prefix)

    def named(name: str) -> str:
        uri, _, local = name.rpartition("\x01")
        return f"{prefixes[uri]}:{local}" if uri else local

    def start(name: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        if depth > MAX_DEPTH or next(elements) > MAX_ELEMENTS:
            raise BadXmp
        builder.start(named(name), {named(key): value for key, value in attributes.items()})

    def end(name: str) -> None:
        nonlocal depth
        depth -= 1
        if (element := builder.end(named(name))).tag == "rdf:RDF":
            closed.append(element)

    def refuse(*_: object) -> None:
        raise BadXmp

    parser.StartNamespaceDeclHandler, parser.StartDoctypeDeclHandler = declare, refuse
    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, builder.data
    parser.buffer_text = True
    try:
        parser.Parse(_decoded(content), True)
    except expat.ExpatError as error:
        # What follows the RDF does not matter, and is often the rest of a longer packet.
        if not closed:
            raise BadXmp from error
    if not closed:
        raise BadXmp
    return closed[-1]
