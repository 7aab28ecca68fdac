"""A kernel or a mask that the user gives as a file."""

import hashlib
from collections.abc import Mapping

import numpy as np

from pipeline.data.images.codec import decode, read_array, read_image
from pipeline.data.images.transforms import with_channels
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow, Refused

KERNEL = "For operator.kind=blur: a .npy file, or an image scaled to sum to 1."


def read_given(key: str, place: str) -> np.ndarray:
    file = Location.parse(place, key)
    if not file.is_file():
        raise Refused(f"{key} {file} does not exist, or is not a file. Check its spelling.")
    array = key == "kernel" and file.name.lower().endswith(".npy")
    try:
        values = read_array(file) if array else with_channels(decode(read_image(file)), 1)[0]
    except BadRow as error:
        raise Refused(f"{key} {file} cannot be read: {error}") from error
    if key == "mask":
        return (values < 0.5).astype(np.float32)
    return values if array else values / max(values.sum(), 1e-12)


def digests(given: Mapping[str, np.ndarray]) -> dict[str, str]:
    return {key: hashlib.sha256(repr(each.shape).encode() + each.tobytes()).hexdigest() for key, each in given.items()}
