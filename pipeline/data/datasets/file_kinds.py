"""Which files are pictures and which are arrays, by their extension or else by their first bytes."""

import os
import posixpath
from collections.abc import Sequence

from pipeline.data.images.codec import has_image_extension, has_image_signature
from pipeline.data.images.dicom import HEAD_BYTES
from pipeline.data.images.values import has_array_extension, is_array
from pipeline.data.storage.location import Location
from pipeline.data.storage.prefetch import prefetched


def images_among(root: Location, names: Sequence[str]) -> list[str]:
    """Those with an image's extension, and those of the others that start as an image does."""
    return pictures_and_arrays(root, names)[0]


def pictures_and_arrays(root: Location, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Arrays are .npy and DICOM files. A DICOMDIR is only a list of those."""
    unsure = [name for name in names if not (has_image_extension(name) or has_array_extension(name))]
    kinds = dict(zip(unsure, prefetched(root, _kind, (root / name for name in unsure)), strict=True))
    pictures = [name for name in names if has_image_extension(name) or kinds.get(name) == "picture"]
    arrays = [name for name in names if has_array_extension(name) or kinds.get(name) == "array"]
    return pictures, [name for name in arrays if posixpath.basename(name).upper() != "DICOMDIR"]


def _kind(file: Location) -> str | None:
    """A file that may not be read counts as a picture, so that it is reported."""
    try:
        head = file.read(HEAD_BYTES)
    except PermissionError:
        return "picture"
    except OSError:
        # A link may lead nowhere, or back to itself.
        if file.exists() if file.scheme else os.path.exists(file.path):
            raise
        return None
    return "array" if is_array(head) else "picture" if has_image_signature(head) else None
