"""An image in a cell of Parquet: its bytes, or a path that may not leave the table's folder."""

import posixpath
import re
from typing import Any

from pipeline.data.images.codec import Unreadable, read_image
from pipeline.data.results.manifest import IMAGES, MANIFEST, RESULTS
from pipeline.data.storage.location import MAX_NAME_BYTES, Location

MAX_PATH_BYTES = 1024


def climbs_out(path: str) -> bool:
    """Whether a program that took this for a file's name, on any system, could end up above its folder."""
    return ".." in path and ".." in re.split(r"[/\\]", path)


def image_bytes(image: Any, folder: Location) -> bytes:
    """The content of a `struct<bytes, path>`. A path counts only where it stays below the Parquet file's folder."""
    content, path = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
    if content is not None:
        return content if isinstance(content, bytes) else Unreadable("its bytes are not binary. Store the image's file")
    if not path:
        return Unreadable("it has neither bytes nor a path")
    if str(path).startswith(f"{IMAGES}/") and folder.name == RESULTS and (folder.parent / MANIFEST).exists():
        folder = folder.parent  # An archive's restored files lie beside its results.
    if not isinstance(path, str) or climbs_out(path) or not folder.holds(file := folder / posixpath.normpath(path)):
        return Unreadable(f"its path {path!r:.200} leaves the Parquet file's folder. Move the image below that")
    # Storage reports an impossible name as a fault of its own, which would end the job.
    name = file.path.removeprefix(folder.path).encode()
    possible = b"\0" not in name and len(name) <= MAX_PATH_BYTES and max(map(len, name.split(b"/"))) <= MAX_NAME_BYTES
    if not (possible and file.is_file()):
        return Unreadable(f"its path {path!r:.200} names no file below the Parquet file's folder")
    return read_image(file)
