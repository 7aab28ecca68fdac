"""The masks of the dust that a job found, which a person may edit.

Each ends with a checksum of its content and its name, which neither an editor nor a copy over another mask keeps true.
So the file alone tells whether it was edited, whatever became of the job that wrote it.
"""

import hashlib
import io
import zlib

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from pipeline.data.results.names import restored_stem
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow

MASKS = "masks"
_PNG_END = b"\0\0\0\0IEND\xae\x42\x60\x82"


def mask_names(scan_id: str) -> tuple[str, str]:
    """Below the folder of masks: for a file of one page, and for one of several."""
    return restored_stem(scan_id) + ".png", restored_stem(scan_id) + ".tif"


def _seal(body: bytes, name: str) -> bytes:
    """The end of a PNG file, with a text chunk before it. After a TIFF's last page, readers pass over both."""
    chunk = b"tEXtscorepipe\0" + hashlib.sha256(body + name.encode(errors="backslashreplace")).hexdigest().encode()
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + _PNG_END


_SEAL_BYTES = len(_seal(b"", ""))


def is_edited(content: bytes, name: str) -> bool:
    """`name` is its path below the folder of masks."""
    return content[-_SEAL_BYTES:] != _seal(content[:-_SEAL_BYTES], name)


class FoundMask:
    """One file's mask, page by page. A file may have thousands, so each is held as a PNG."""

    def __init__(self) -> None:
        self._pages: list[bytes] = []

    def add(self, observed: np.ndarray | None, height: int, width: int) -> None:
        marks, file = np.zeros((height, width), np.uint8), io.BytesIO()
        if observed is not None:
            marks.fill(255)
            np.copyto(marks, 0, where=observed.reshape(height, width))
        # In 8 bits, since editors offer few tools for a picture of 1 bit.
        Image.fromarray(marks).save(file, "PNG", compress_type=zlib.Z_RLE)
        self._pages.append(file.getvalue())

    def file(self, scan_id: str) -> tuple[str, bytes]:
        """Its name and its content."""
        name = mask_names(scan_id)[len(self._pages) > 1]
        if len(self._pages) == 1:
            body = self._pages[0].removesuffix(_PNG_END)
        else:
            import tifffile

            with tifffile.TiffWriter(file := io.BytesIO()) as tiff:
                for page in self._pages:
                    tiff.write(np.asarray(PngImageFile(io.BytesIO(page))), compression="zlib", metadata=None)
            body = file.getvalue()
        return name, body + _seal(body, name)


def save_mask(output: Location, scan_id: str, found: FoundMask | None) -> str | None:
    """Replace the mask that was found before by this one, or by none. Gives its path, unless one was edited."""
    files = {name: output / MASKS / name for name in mask_names(scan_id)}
    earlier = {name: is_edited(file.read(), name) for name, file in files.items() if file.is_file()}
    own, content = found.file(scan_id) if found and not any(earlier.values()) else (None, b"")
    for name in (name for name, edited in earlier.items() if not edited and name != own):
        files[name].discard()
    if own is None:
        return None
    try:
        files[own].write(content)
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise BadRow(f"a file or folder is in the way of its mask, {files[own]}. Move that away") from error
    return f"{MASKS}/{own}"
