"""An archive: image files with their masks and sidecars, or the rows of a table of images."""

import json
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

from pipeline.data.datasets.file_kinds import images_among
from pipeline.data.datasets.image_cells import climbs_out
from pipeline.data.datasets.mask_names import NO_MASKS, match_masks
from pipeline.data.datasets.sources import Chunk, image_rows
from pipeline.data.images.codec import has_image_extension
from pipeline.data.results.manifest import MANIFEST
from pipeline.data.results.names import without_extension
from pipeline.data.storage.compact import NumberByName, Packed
from pipeline.data.storage.listing import Listing, Stamp
from pipeline.data.storage.location import Location, printable
from pipeline.errors import Refused

SHOWN_KINDS = 12
"""Of the files that are skipped, one of each extension is named."""
_SIDECARS = (".xmp", ".XMP")


class ImageFile(NamedTuple):
    name: str
    """Its path below the archive."""
    mask: str | None = None
    fault: str | None = None
    sidecar: str | None = None
    size: int = 0
    stamp: str = ""
    """The sizes and modification times of the file, its mask and its sidecar."""
    row: tuple[Chunk, int] | None = None
    """Where it lies, if it is a row of a table."""
    overrides: str = ""
    """The settings in which it differs from the job, as JSON."""
    suspect: bool = False
    """Whether it is to be done again even if it has not changed."""
    earlier: int | None = None
    """The `lineage` of its copy, if it was restored before."""
    saved_mask: str | None = None
    """Its mask among those that the output holds, which counts only if a person has edited it."""

    @property
    def id(self) -> str:
        return printable(self.name)


@dataclass(frozen=True)
class Archive:
    root: Location
    scans: Packed[ImageFile]
    ignored: int
    """Files that are no images."""
    masks: Location | None = None
    notes: tuple[str, ...] = ()

    def places(self) -> dict[str, Location]:
        """What every worker must see, by the key that names it."""
        return {"input": self.root} | ({"masks": self.masks} if self.masks else {})


def without_outputs(listing: Listing) -> Listing:
    """Without the folders below it that `restore` or `compare` wrote, whichever job that was."""
    outputs: tuple[str, ...] = ()
    for name in (name for name in listing.names if name.endswith(f"/{MANIFEST}")):
        with suppress(ValueError, AttributeError):
            if json.loads((listing.root / name).read()).get("job") in ("restore", "compare"):
                outputs += (name.removesuffix(MANIFEST),)
    return listing.where(lambda name: not name.startswith(outputs)) if outputs else listing


def find_archive(
    listing: Listing, masks: Listing | None = None, is_known: Callable[[str], bool] = lambda name: False
) -> Archive:
    """A file that `is_known` to be an image is not opened to find that out."""
    root = listing.root
    mask_stamps = (
        NumberByName(((masks.root / name).path, hash(stamp)) for name, stamp in masks.files()) if masks else None
    )
    if mask_stamps:
        listing = listing.where(lambda name: mask_stamps.get((root / name).path) is None)
    images, skipped = _images(listing, is_known)
    if not images.names and not masks and (rows := Packed(_table_rows(listing))):
        return Archive(root, rows, 0)
    if not images.names:
        raise Refused(
            f"input {root} holds no images and no Parquet. Give a folder of image files, or measurements."
            + (" Its masks do not count." if masks else "")
        )
    matched = match_masks(images.names, masks, masks.one_file) if masks else NO_MASKS
    sidecars = NumberByName((name, hash(stamp)) for name, stamp in skipped.files() if name.endswith(_SIDECARS))
    scans = Packed[ImageFile]()
    for name, stamp in images.files():
        mask, sidecar = matched.by_image.get(name, matched.for_all), _sidecar(name, sidecars)
        of_mask = mask_stamps.get((masks.root / mask).path) if masks and mask_stamps and mask else None
        stamps = f"{stamp[0]} {stamp[1]} {of_mask} {sidecar and sidecars.get(sidecar)}"
        scans.append(ImageFile(name, mask, matched.faults.get(name), sidecar, stamp[0], stamps))
    if sidecars:
        used = NumberByName((scan.sidecar, 0) for scan in scans if scan.sidecar)
        skipped = skipped.where(lambda name: used.get(name) is None)
    notes = matched.notes + _skipped_note(skipped.names)
    return Archive(root, scans, listing.hidden + len(skipped.names), masks.root if masks else None, notes)


def _images(listing: Listing, is_known: Callable[[str], bool]) -> tuple[Listing, Listing]:
    """The images, and the other files."""
    unsure = Packed(
        name for name in listing.names if not (has_image_extension(name) or name.endswith(_SIDECARS) or is_known(name))
    )

    def others() -> Iterator[tuple[str, int]]:
        for names in map(list, unsure.shards()):
            yield from ((name, 0) for name in set(names).difference(images_among(listing.root, names)))

    other = NumberByName(others())

    def is_image(name: str) -> bool:
        return has_image_extension(name) or not (name.endswith(_SIDECARS) or other.get(name) is not None)

    return listing.where(is_image), listing.where(lambda name: not is_image(name))


def _sidecar(name: str, sidecars: NumberByName) -> str | None:
    """That of a.jpg is a.jpg.xmp, as darktable and digiKam write it, or a.xmp, as Adobe's programs do."""
    names = (stem + suffix for stem in (name, without_extension(name)) for suffix in _SIDECARS) if sidecars else ()
    return next((each for each in names if sidecars.get(each) is not None), None)


def _table_rows(listing: Listing) -> Iterator[ImageFile]:
    stamps: dict[str, Stamp] = dict(listing.files())
    for chunk, row, name in image_rows(listing):
        # An id becomes a copy's path, and must not lead out of the output.
        if climbs_out(name) or "\0" in name or {"", "."} & set(name.split("/")):
            name = "%" + quote(name, safe="")
        yield ImageFile(name, stamp="{} {}".format(*stamps[chunk.name]), row=(chunk, row))


def _skipped_note(names: Iterable[str]) -> tuple[str, ...]:
    kinds: dict[str, str] = {}
    for name in names:
        if len(kinds) < SHOWN_KINDS:
            kinds.setdefault(posixpath.splitext(name)[1].lower(), printable(name))
    return (f"Files that are not images are skipped, such as {', '.join(kinds.values())}.",) if kinds else ()
