"""What the last job found in the images, so that one with `recheck=false` need not read them again."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from pipeline.data.results.manifest import read_json, write_json
from pipeline.data.storage.listing import Listing
from pipeline.data.storage.location import Location

_FILE = "last-look.json"


class LastLook(NamedTuple):
    stamps: str
    """A digest of the settings, and of every file's name, size and modification time."""
    attempt: str
    images: int
    failures: list[tuple[str, str]]

    @classmethod
    def read(cls, folder: Location) -> "LastLook | None":
        if not (folder / _FILE).exists():
            return None
        stored = read_json(folder / _FILE)
        return cls(stored["stamps"], stored["attempt"], stored["images"], [tuple(each) for each in stored["failures"]])

    def write(self, folder: Location) -> None:
        write_json(folder / _FILE, self._asdict())


def digest_of_stamps(settings: object, listings: Iterable[Listing]) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for listing in listings:
        digest.update(repr((len(listing.names), listing.hidden)).encode())
        for file in listing.files():
            digest.update(ascii(file).encode())
    return digest.hexdigest()
