"""What a copy says about itself: the original's captions, gathered into one XMP packet, and where it came from."""

import uuid
from datetime import UTC, datetime
from typing import NamedTuple, Self

from pipeline.data.images.iptc import add_iptc
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.page import Page
from pipeline.data.images.regions import Turn, move_regions
from pipeline.data.images.xmp import BadXmp, Packet, structure
from pipeline.data.storage.location import printable
from pipeline.version import __version__

_MOST_PACKETS = 16
_IDS = {
    "stRef:documentID": "xmpMM:DocumentID",
    "stRef:instanceID": "xmpMM:InstanceID",
    "stRef:originalDocumentID": "xmpMM:OriginalDocumentID",
}
# These tell of the original's file, or point to parts of it that a copy lacks. By the start of their names.
_OUTDATED = {
    "xmp:Thumbnails": LeftOut.PREVIEW,
    "hdrgm:": LeftOut.MAP,
    "Container:": None,
    "GCamera:MotionPhoto": None,
    "GCamera:MicroVideo": None,
    "xmpNote:HasExtendedXMP": None,
    "photoshop:LegacyIPTCDigest": None,
    "photoshop:SidecarForExtension": None,
    "scorepipe:Source": None,
}


class Origin(NamedTuple):
    name: str
    """The original's path below the archive."""
    sha256: str
    sidecar: bytes | None = None
    """The content of its XMP sidecar."""


class Derivation(NamedTuple):
    """The making of one copy, which all of its pages tell of."""

    origin: Origin
    document: uuid.UUID
    instance: uuid.UUID
    when: str

    @classmethod
    def now(cls, origin: Origin) -> Self:
        return cls(origin, uuid.uuid4(), uuid.uuid4(), datetime.now(UTC).isoformat(timespec="seconds"))


def gathered(page: Page, sidecar: bytes | None) -> tuple[Packet, set[LeftOut]]:
    """Where several state a property, the sidecar wins, then the file's own XMP, and then its IPTC."""
    metadata, packet, left_out = page.metadata, Packet(), set()
    if sidecar is not None:
        try:
            packet.merge(sidecar)
        except BadXmp:
            left_out.add(LeftOut.BROKEN_SIDECAR)
        if packet.text("tiff:Orientation") not in ("", "0", str(metadata.orientation)):
            left_out.add(LeftOut.ROTATION)
    # A sidecar may have IDs of its own, and the copy is derived from the file.
    sidecars_ids = {name: packet.properties.pop(name) for name in _IDS.values() if packet.states(name)}
    left_out |= {LeftOut.BROKEN_XMP} if len(metadata.xmp) > _MOST_PACKETS else set()
    for content in metadata.xmp[:_MOST_PACKETS]:
        try:
            packet.merge(content)
        except BadXmp:
            left_out.add(LeftOut.BROKEN_XMP)
    if not packet.states("xmpMM:DocumentID"):
        packet.properties |= sidecars_ids
    left_out |= add_iptc(packet, metadata.iptc)
    for start, loss in _OUTDATED.items():
        for name in [name for name in packet.properties if name.startswith(start)]:
            del packet.properties[name]
            left_out |= {loss} if loss else set()
    _follow_geometry(packet, page)
    return packet, left_out


def _follow_geometry(packet: Packet, page: Page) -> None:
    metadata, (height, width) = page.metadata, page.pixels.shape[1:]
    restate(packet, {"tiff:Orientation": "1"})
    if (metadata.orientation, metadata.scale) == (1, 1):
        return
    stored = Turn(metadata.orientation, scale=1 / metadata.scale).size(width, height)
    move_regions(packet, Turn(metadata.orientation, *stored, metadata.scale))
    restate(packet, dict.fromkeys(("tiff:ImageWidth", "exif:PixelXDimension"), str(width)))
    restate(packet, dict.fromkeys(("tiff:ImageLength", "exif:PixelYDimension"), str(height)))
    if metadata.dpi:
        across, down = (f"{round(each * 1000)}/1000" for each in metadata.dpi)
        restate(packet, {"tiff:XResolution": across, "tiff:YResolution": down, "tiff:ResolutionUnit": "2"})


def restate(packet: Packet, values: dict[str, str]) -> None:
    """Correct those of these simple properties that the packet has."""
    for name, value in values.items():
        if isinstance(old := packet.properties.get(name), str):
            packet.properties[name] = value
        elif old is not None:
            old.clear()
            old.text = value


def sign(packet: Packet, record: str, derivation: Derivation | None) -> None:
    """Add the record to any earlier ones, and put the copy's identity in place of the original's (XMP Part 2, 1.2)."""
    packet.set_array("scorepipe:Restored", "Seq", [*packet.items("scorepipe:Restored"), record])
    source = {field: packet.text(name) for field, name in _IDS.items()}
    for name in ("xmpMM:DocumentID", "xmpMM:InstanceID"):
        packet.properties.pop(name, None)
    if source["stRef:documentID"] and not source["stRef:originalDocumentID"]:
        packet.properties["xmpMM:OriginalDocumentID"] = source["stRef:documentID"]
    if derivation:
        name = source["stRef:filePath"] = printable(derivation.origin.name)
        instance = f"xmp.iid:{derivation.instance}"
        packet.properties |= {
            "xmpMM:DocumentID": f"xmp.did:{derivation.document}",
            "xmpMM:InstanceID": instance,
            "xmp:MetadataDate": derivation.when,
            "scorepipe:SourceFile": name,
            "scorepipe:SourceSHA256": derivation.origin.sha256,
        }
        event = {
            "stEvt:action": "derived",
            "stEvt:instanceID": instance,
            "stEvt:when": derivation.when,
            "stEvt:softwareAgent": f"scorepipe {__version__}",
            "stEvt:parameters": f"restored from {name}, whose SHA-256 is {derivation.origin.sha256}",
        }
        packet.set_array("xmpMM:History", "Seq", [*packet.items("xmpMM:History"), structure("rdf:li", event)])
    if any(source.values()):
        packet.properties["xmpMM:DerivedFrom"] = structure("xmpMM:DerivedFrom", source)
