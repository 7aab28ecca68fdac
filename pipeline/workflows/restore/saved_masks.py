"""Which of an archive's files have a mask in the output, from one listing of that folder."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.images.codec import has_image_extension
from pipeline.data.results.saved_masks import is_edited, mask_names
from pipeline.data.storage.compact import NumberByName, Packed
from pipeline.data.storage.listing import Stamp, files_below, is_hidden
from pipeline.data.storage.location import Location


class SavedMasks:
    def __init__(self, folder: Location) -> None:
        self._folder = folder
        files = files_below(folder, stamped=True) if folder.exists() else ()
        self._files = Packed[tuple[str, Stamp]](each for each in files if not is_hidden(each[0]))

    @cached_property
    def _stamps(self) -> NumberByName:
        return NumberByName((name, hash(stamp)) for name, stamp in self._files)

    def _is_edited(self, name: str) -> bool:
        return is_edited((self._folder / name).read(), name)

    def applied(self, scan: ImageFile) -> ImageFile:
        """The file with its mask, whose size and modification time then count as its own do."""
        names = [name for name in mask_names(scan.id) if self._stamps.get(name) is not None] if self._files else []
        if len(names) > 1:
            # A person saved it in the other format, beside the one that was found.
            names = [name for name in names if self._is_edited(name)] or names[:1]
        if len(names) > 1:
            return scan._replace(fault=f"it has two edited masks in {self._folder}, {' and '.join(names)}. Remove one")
        return scan._replace(saved_mask=names[0], stamp=f"{scan.stamp} {self._stamps.get(names[0])}") if names else scan

    def notes(self, scans: Iterable[ImageFile]) -> Iterator[str]:
        """An edit that was saved under another name would otherwise be passed over in silence."""
        if not self._files:
            return
        known = NumberByName((name, 0) for scan in scans for name in mask_names(scan.id))
        for name, _ in self._files:
            if has_image_extension(name) and known.get(name) is None and self._is_edited(name):
                yield (
                    f"{self._folder / name} is the mask of no image, and is not used. "
                    "The mask of 1962/a.jpg is saved as 1962/a.jpg.png."
                )
                return
