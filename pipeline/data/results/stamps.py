"""Which files were found to be as their rows say, by size and modification time. `recheck=false` trusts those.

They are kept apart from the rows, since a file that was only moved or touched gets a new stamp and no new row.
Losing them costs one more reading of the input, and nothing else.
"""

import time
from collections.abc import Iterable

import numpy as np

from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.results.manifest import STAMPS
from pipeline.data.results.store import Stored, digest_key
from pipeline.data.storage.compact import find_key, hashed
from pipeline.data.storage.location import Location

SAVE_SECONDS = 300
_BYTES = 8


def stamp_of(scan: ImageFile) -> str:
    return f"{scan.id} {scan.stamp} {scan.overrides}"


def _key(stamp: str, digest: bytes) -> bytes:
    return hashed(f"{stamp} {digest.hex()}", _BYTES)


class Stamps:
    """A file of sorted hashes, each of a stamp and of the checksum that went with it."""

    def __init__(self, output: Location) -> None:
        self._file = output / STAMPS
        content = self._file.read() if self._file.exists() else b""
        self._keys = np.frombuffer(content, f"S{_BYTES}", len(content) // _BYTES)
        self._new, self._saved = bytearray(), time.monotonic()

    def __len__(self) -> int:
        return len(self._keys)

    def unchanged(self, scan: ImageFile, stored: Stored) -> bool:
        digest = stored.digest_of(scan.id)
        return digest is not None and find_key(self._keys, _key(stamp_of(scan), digest)) is not None

    def add(self, stamp: str, digest: str) -> None:
        """Of a file that has just been restored. They are saved now and then, in case the job is killed."""
        self._new += _key(stamp, digest_key(digest))
        if time.monotonic() - self._saved > SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._new:
            self._write(self._new + self._keys.tobytes())

    def replace(self, scans: Iterable[ImageFile], stored: Stored) -> None:
        """From now on these are the only ones, as far as they have succeeded."""
        keys = bytearray()
        for scan in scans:
            if (digest := stored.digest_of(scan.id)) is not None:
                keys += _key(stamp_of(scan), digest)
        self._write(keys)

    def has_table(self, stamp: str) -> bool:
        """Whether a file of measurements was read to its end with this stamp."""
        return find_key(self._keys, hashed(stamp, _BYTES)) is not None

    def replace_tables(self, stamps: Iterable[str]) -> None:
        self._write(bytearray().join(hashed(stamp, _BYTES) for stamp in stamps))

    def _write(self, content: bytearray) -> None:
        keys = np.frombuffer(content, f"S{_BYTES}")
        keys.sort()
        if not np.array_equal(keys, self._keys):
            self._file.write(memoryview(content))
        self._keys, self._new, self._saved = keys, bytearray(), time.monotonic()
