"""An archive: a folder of image files, their masks, and the names of their restored copies."""

import hashlib
import json
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple
from unicodedata import normalize

from pipeline.data.datasets.sources import MAX_NAME_BYTES, images_among
from pipeline.data.images.codec import has_image_extension
from pipeline.data.images.writer import SUFFIXES
from pipeline.data.results.manifest import MANIFEST
from pipeline.data.storage.location import Listing, Location, printable
from pipeline.errors import Refused

SPREAD = ".spread"
SHOWN_KINDS = 12
"""Of the files that are skipped, one of each extension is named."""
_ADDED_BYTES = len(SPREAD) + max(map(len, SUFFIXES.values()))


class ImageFile(NamedTuple):
    name: str
    """Its path below the archive."""
    mask: str | None = None
    fault: str | None = None

    @property
    def id(self) -> str:
        return printable(self.name)


@dataclass(frozen=True)
class Archive:
    root: Location
    scans: list[ImageFile]
    ignored: int
    """Files that are no images."""
    masks: Location | None = None
    notes: tuple[str, ...] = ()


def restored_stem(scan_id: str) -> str:
    """With a suffix, the restored file's path. A name with no room for one is cut, and a hash keeps it apart."""
    folder, name = posixpath.split(scan_id)
    if len(name.encode()) + _ADDED_BYTES <= MAX_NAME_BYTES:
        return scan_id
    mark = "~" + hashlib.sha256(name.encode()).hexdigest()[:12]
    return posixpath.join(
        folder, name.encode()[: MAX_NAME_BYTES - _ADDED_BYTES - len(mark)].decode(errors="ignore") + mark
    )


def without_outputs(listing: Listing) -> Listing:
    """Without the folders below it that `restore` wrote, whichever job that was."""
    outputs = []
    for name in (name for name in listing.names if name.endswith(f"/{MANIFEST}")):
        with suppress(ValueError, AttributeError):
            outputs += [name.removesuffix(MANIFEST)] * (
                json.loads((listing.root / name).read()).get("job") == "restore"
            )
    return replace(listing, names=[name for name in listing.names if not name.startswith(tuple(outputs))])


def find_archive(listing: Listing, masks: Listing | None) -> Archive:
    root, names = listing.root, listing.names
    if masks:
        own = {(masks.root / name).path for name in masks.names}
        names = [name for name in names if (root / name).path not in own]
    images = images_among(root, names)
    if not images:
        raise Refused(
            f"input {root} holds no images and no Parquet. Give a folder of image files, or measurements."
            + (" Its masks do not count." if masks else "")
        )
    scans, notes = _with_masks(images, masks) if masks else ([ImageFile(name) for name in images], ())
    kinds = {posixpath.splitext(name)[1].lower(): name for name in sorted(set(names) - set(images), reverse=True)}
    if kinds:
        shown = ", ".join(map(printable, sorted(kinds.values())[:SHOWN_KINDS]))
        notes += (f"Files that are not images are skipped, such as {shown}.",)
    return Archive(root, _apart(scans), listing.hidden + len(names) - len(images), masks.root if masks else None, notes)


def _folded(name: str) -> str:
    """A mask may have been saved on a system that spells names in another way."""
    return normalize("NFC", name).casefold()


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if has_image_extension(name) else name


def _with_masks(images: Sequence[str], listing: Listing) -> tuple[list[ImageFile], tuple[str, ...]]:
    """The mask of a.jpg is a.jpg, else a.jpg.png or the like, else a.png or the like."""
    found: dict[str, list[str]] = defaultdict(list)
    faults: dict[str, str] = {}
    left = images_among(listing.root, listing.names)
    for of_image, of_mask in (
        (str, str),
        (str, _stem),
        (_folded, _folded),
        (_folded, lambda name: _folded(_stem(name))),
    ):
        left = _match((each for each in images if each not in found), left, of_image, of_mask, found, faults)
    for key in (_stem, lambda name: _folded(_stem(name))):
        left = _match((each for each in images if each not in found), left, key, key, found, faults)
    if not found:
        raise Refused(
            f"masks {listing.root} holds no mask for any image. That of {printable(images[0])} would be "
            f"{listing.root / printable(_stem(images[0]))}.png."
        )
    scans = [ImageFile(name, next(iter(found.get(name, ())), None), faults.get(name)) for name in images]
    notes = [f"Masks: {len(found):,} of the {len(images):,} images have one."]
    notes += (
        [f"Masks that belong to no image are left out ({len(left):,}), such as {printable(left[0])}."] if left else []
    )
    return scans, tuple(notes)


def _match(
    images: Iterable[str],
    masks: Sequence[str],
    of_image: Callable[[str], str],
    of_mask: Callable[[str], str],
    found: dict[str, list[str]],
    faults: dict[str, str],
) -> list[str]:
    """Pair images and masks whose keys are equal, and return the unmatched masks."""
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for mask in masks:
        groups.setdefault(of_mask(mask), ([], []))[1].append(mask)
    for image in list(images) if groups else ():
        if group := groups.get(of_image(image)):
            group[0].append(image)
    for owners, candidates in groups.values():
        for image in owners:
            found[image] = candidates
            if len(owners) > 1 or len(candidates) > 1:
                rivals = f"the images {' and '.join(owners[:3])}, and the masks {' and '.join(candidates[:3])}"
                faults[image] = printable(f"its mask is unclear: there are {rivals}. Name it {image}.png")
    return [mask for owners, candidates in groups.values() if not owners for mask in candidates]


def _apart(scans: Sequence[ImageFile]) -> list[ImageFile]:
    """Mark as failed each file whose restored copy would take the place of another file, or of a folder."""
    stems = {restored_stem(scan.id) for scan in scans}
    folders = {stem[:end] for stem in stems for end, letter in enumerate(stem) if letter == "/"}
    ids: set[str] = set()
    result = []
    for scan in scans:
        stem = restored_stem(scan.id)
        if scan.id in ids:
            raise Refused(f"two files of the input are known as {scan.id}, one by a name that is not UTF-8. Rename it.")
        ids.add(scan.id)
        taken = any(stem + kind + suffix in folders for kind in ("", SPREAD) for suffix in SUFFIXES.values())
        if taken or (stem.endswith(SPREAD) and stem.removesuffix(SPREAD) in stems):
            scan = scan._replace(fault="its restored copy would have the name of a folder or a spread map. Rename it")
        result.append(scan)
    return result
