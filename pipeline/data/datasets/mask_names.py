"""Which mask belongs to which image of an archive."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple
from unicodedata import normalize

from pipeline.data.datasets.file_kinds import images_among
from pipeline.data.results.names import without_extension
from pipeline.data.storage.listing import Listing
from pipeline.data.storage.location import printable
from pipeline.errors import Refused


class MaskNames(NamedTuple):
    by_image: dict[str, str]
    for_all: str | None
    faults: dict[str, str]
    """Of the images whose mask is unclear."""
    notes: tuple[str, ...]


NO_MASKS = MaskNames({}, None, {}, ())


def folded(name: str) -> str:
    """A name may have been saved or typed on a system that spells it in another way."""
    return normalize("NFC", name).casefold()


def match_masks(images: Sequence[str], listing: Listing, one_file: bool) -> MaskNames:
    """The mask of a.jpg is a.jpg, else a.jpg.png or the like, else a.png or the like.

    With `one_file`, a mask that is named after no image serves them all.
    """
    found: dict[str, str] = {}
    faults: dict[str, str] = {}
    left = images_among(listing.root, listing.names)

    def folded_stem(name: str) -> str:
        return folded(without_extension(name))

    for of_image, of_mask in (
        (str, str),
        (str, without_extension),
        (folded, folded),
        (folded, folded_stem),
        (without_extension, without_extension),
        (folded_stem, folded_stem),
    ):
        left = _match((each for each in images if each not in found), left, of_image, of_mask, found, faults)
    if not found and one_file and left:
        return MaskNames({}, left[0], {}, (f"Masks: {printable(left[0])} serves all {len(images):,} images.",))
    if not found:
        given = listing.root / listing.names[0] if one_file else listing.root
        raise Refused(
            f"masks {given} holds no mask for any image. That of {printable(images[0])} would be "
            f"{listing.root / printable(without_extension(images[0]))}.png."
        )
    notes = [f"Masks: {len(found):,} of the {len(images):,} images have one."]
    if left:
        notes.append(f"Masks that belong to no image are left out ({len(left):,}), such as {printable(left[0])}.")
    return MaskNames(found, None, faults, tuple(notes))


def _match(
    images: Iterable[str],
    masks: Sequence[str],
    of_image: Callable[[str], str],
    of_mask: Callable[[str], str],
    found: dict[str, str],
    faults: dict[str, str],
) -> list[str]:
    """Pair images and masks whose keys are equal, and return the unmatched masks."""
    groups: dict[str, tuple[list[str], list[str]]] = {}
    for mask in masks:
        groups.setdefault(of_mask(mask), ([], []))[1].append(mask)
    for image in images if groups else ():
        if group := groups.get(of_image(image)):
            group[0].append(image)
    for owners, candidates in groups.values():
        for image in owners:
            found[image] = candidates[0]
            if len(owners) > 1 or len(candidates) > 1:
                rivals = f"the images {' and '.join(owners[:3])}, and the masks {' and '.join(candidates[:3])}"
                faults[image] = printable(f"its mask is unclear: there are {rivals}. Name it {image}.png")
    return [mask for owners, candidates in groups.values() if not owners for mask in candidates]
