"""What an archive's restored copies are called."""

import hashlib
import posixpath
from dataclasses import dataclass

from pipeline.data.images.codec import has_image_extension
from pipeline.data.images.writer import SUFFIXES, FileFormat
from pipeline.data.storage.location import MAX_NAME_BYTES

SPREAD = ".spread"
FLOAT_SPREAD = SPREAD + ".npz"
_ADDED_BYTES = len(SPREAD + ".png")
_OTHER_SPELLINGS = {".tiff": ".tif", ".jpeg": ".jpg", ".jpe": ".jpg", ".jfif": ".jpg"}


def restored_stem(scan_id: str) -> str:
    """With a suffix, the restored file's path. A name with no room for one is cut, and a hash keeps it apart."""
    if 4 * len(scan_id) + _ADDED_BYTES <= MAX_NAME_BYTES:
        return scan_id
    folder, name = posixpath.split(scan_id)
    if len(name.encode()) + _ADDED_BYTES <= MAX_NAME_BYTES:
        return scan_id
    mark = "~" + hashlib.sha256(name.encode()).hexdigest()[:12]
    return posixpath.join(
        folder, name.encode()[: MAX_NAME_BYTES - _ADDED_BYTES - len(mark)].decode(errors="ignore") + mark
    )


def without_extension(name: str) -> str:
    return name.rpartition(".")[0] if has_image_extension(name) else name


@dataclass(frozen=True)
class Naming:
    """All its paths are below the folder of copies."""

    same_names: bool = False
    format: str = "png"
    """The one that the job asks for."""

    @property
    def same_format(self) -> bool:
        return self.format == "same"

    def stem(self, scan_id: str) -> str:
        """What gets the format's suffix, where the copy does not have the original's whole name."""
        return restored_stem(without_extension(scan_id) if self.same_names and not self.same_format else scan_id)

    def path(self, scan_id: str, kind: FileFormat, original: FileFormat | None) -> str:
        extension = posixpath.splitext(scan_id)[1].lower()
        suits = _OTHER_SPELLINGS.get(extension, extension) == SUFFIXES[kind] or (self.same_format and kind == original)
        return scan_id if suits and self._may_keep(scan_id) else self.stem(scan_id) + SUFFIXES[kind]

    def possible(self, scan_id: str) -> list[str]:
        """Every path that this file's copy may have. Its format is known only once it is restored."""
        stem = self.stem(scan_id)
        kinds = (kind for kind in SUFFIXES if self.same_format or kind in ("png", "tiff", "jpeg", self.format))
        return [scan_id] * self._may_keep(scan_id) + [stem + SUFFIXES[kind] for kind in kinds]

    def _may_keep(self, scan_id: str) -> bool:
        return self.same_names and len(posixpath.basename(scan_id).encode()) <= MAX_NAME_BYTES
