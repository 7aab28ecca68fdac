"""Finding the files of an archive whose copies would take each other's place, before any is written."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, pairwise
from operator import itemgetter

from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.images.codec import has_image_extension
from pipeline.data.images.writer import SUFFIXES
from pipeline.data.results.names import FLOAT_SPREAD, SPREAD, Naming, restored_stem, without_extension
from pipeline.data.storage.compact import sorted_on_disk
from pipeline.data.storage.location import Location
from pipeline.errors import Refused

TAKEN = "its restored copy would have the name of a folder or a spread map. Rename it"


def blocked_files(scans: Sequence[ImageFile], naming: Naming) -> set[str]:
    """The ids of the files whose copy would have the name of a folder, or of another file's spread map."""
    # Only the rare names that can clash are held.
    folders, like_spreads, renamed, last = set[str](), dict[str, str](), set[str](), None
    for scan in scans:
        if (folder := posixpath.dirname(scan.id)) != last:
            last = folder
            while folder:
                if naming.same_names or has_image_extension(folder) or folder.endswith(FLOAT_SPREAD):
                    folders.add(folder)
                folder = posixpath.dirname(folder)
        if SPREAD in scan.id:
            stems = (without_extension(path) for path in naming.possible(scan.id))
            like_spreads |= {stem.removesuffix(SPREAD): scan.id for stem in stems if stem.endswith(SPREAD)}
        if scan.id != scan.name:
            _refuse_namesake(scan.id, renamed)
            renamed.add(scan.id)
    blocked = set()
    for scan in scans if folders or like_spreads or renamed else ():
        if scan.id == scan.name:
            _refuse_namesake(scan.id, renamed)
        stem = restored_stem(scan.id)
        spreads = stem + FLOAT_SPREAD, *(stem + SPREAD + each for each in SUFFIXES.values())
        if not folders.isdisjoint([*naming.possible(scan.id), *spreads]):
            blocked.add(scan.id)
        if stem in like_spreads:
            blocked.add(like_spreads[stem])
    return blocked


def _refuse_namesake(scan_id: str, others: set[str]) -> None:
    if scan_id in others:
        raise Refused(f"two files of the input are known as {scan_id}, one by a name that is not UTF-8. Rename it.")


def refuse_collisions(ids: Iterable[str], done_before: Iterable[str], naming: Naming, images: Location) -> None:
    """With the originals' own names, two copies may need one. The copy of a removed original keeps its name too."""

    def claims(scan_id: str, present: bool) -> Iterator[tuple[str, str, bool]]:
        yield naming.stem(scan_id), scan_id, present
        if naming.same_format and scan_id.endswith(tuple(SUFFIXES.values())):
            # The copy of a.heic is a.heic.png, since that format cannot be written.
            yield scan_id.rpartition(".")[0], scan_id, present

    def has_copy(scan_id: str) -> bool:
        return any((images / name).is_file() for name in naming.possible(scan_id))

    every = chain(((each, True) for each in ids), ((each, False) for each in done_before))
    clashes, example = 0, ""
    for stem, group in groupby(sorted_on_disk(claim for each in every for claim in claims(*each)), itemgetter(0)):
        owners = {scan_id: present for _, scan_id, present in group}
        if len(owners) > 1:
            owners = {each: present for each, present in owners.items() if present or has_copy(each)}
        # a.tif and a.jpg keep their own names, so only a file that is called a can be in their way.
        if len(owners) > 1 and any(owners.values()) and any(naming.stem(each) == stem for each in owners):
            clashes += 1
            names = [each if present else f"{each} (restored earlier)" for each, present in owners.items()]
            example = example or " and ".join(next(pairwise(names)))
    if clashes:
        others = f", as could {clashes - 1:,} other pairs" if clashes > 1 else ""
        remedy = "move the earlier copy away" if "(restored earlier)" in example else "leave out names"
        raise Refused(f"names=same could give the copies of {example} one name{others}. Rename one, or {remedy}.")
