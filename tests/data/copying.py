"""Files to copy, and a reader of XMP that shares nothing with the product's."""

import io
import struct
import xml.etree.ElementTree as ET

import numpy as np
import tifffile
from PIL import Image

from pipeline.data.images.codec import decode_pages
from pipeline.data.images.writer import PageWithProvenance, encode_copy

DEEP = np.random.default_rng(0).integers(65536, size=(24, 40, 4), dtype="u2")
RGBA = (DEEP >> 8).astype("u1")
RGB = RGBA[..., :3].copy()
RECORD = 'Restored by scorepipe. {"model": "<a> & b"}'
NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "xmpMM": "http://ns.adobe.com/xap/1.0/mm/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "area": "http://ns.adobe.com/xmp/sType/Area#",
    "dim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "MP": "http://ns.microsoft.com/photo/1.2/",
    "MPRI": "http://ns.microsoft.com/photo/1.2/t/RegionInfo#",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
    "ext": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "note": "http://ns.adobe.com/xmp/note/",
}


def copy_of(content, wanted="png", *options):
    return encode_copy((PageWithProvenance(page, RECORD) for page in decode_pages(content)), wanted, *options)


def saved(pixels, kind, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def tiff(*pages):
    """Each page is its pixels and its options."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for pixels, options in pages:
            writer.write(pixels, metadata=None, **options)
    return file.getvalue()


def opened(content):
    return Image.open(io.BytesIO(content))


def exif_with(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


def segment(marker, data):
    return bytes([0xFF, marker]) + struct.pack(">H", len(data) + 2) + data


def box(kind, data):
    return struct.pack(">I", len(data) + 8) + kind + data


def packet(elements="", attributes=""):
    declared = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items())
    description = f'<rdf:Description rdf:about="" {attributes}>{elements}</rdf:Description>'
    return f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF {declared}>{description}</rdf:RDF></x:xmpmeta>'.encode()


def array(name, kind, *items):
    language = ' xml:lang="x-default"' if kind == "Alt" else ""
    return (
        f"<{name}><rdf:{kind}>{''.join(f'<rdf:li{language}>{each}</rdf:li>' for each in items)}</rdf:{kind}></{name}>"
    )


def xmp_of(content):
    return ET.fromstring(content[content.index(b"<x:xmpmeta") : content.index(b"</x:xmpmeta>") + 12])


def said(root, name):
    """The texts of the properties or fields of this name, in any namespace and either form."""
    attributes = [value for each in root.iter() for key, value in each.items() if key.endswith("}" + name)]
    return attributes + [text for each in root.iterfind(f".//{{*}}{name}") for text in each.itertext() if text.strip()]
