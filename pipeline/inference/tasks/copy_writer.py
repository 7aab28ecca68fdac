"""How a worker stores one restored file: the copy in its format and under its name, and the pictures beside it."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.page import Page
from pipeline.data.images.writer import (
    SUFFIXES,
    Compression,
    Copy,
    FileFormat,
    Origin,
    PageWithProvenance,
    encode_copy,
    format_of,
)
from pipeline.data.results.copies import lineage
from pipeline.data.results.manifest import IMAGES, REPLACED
from pipeline.data.results.names import FLOAT_SPREAD, SPREAD, Naming, restored_stem
from pipeline.data.results.std_map import spread_floats, spread_map
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow
from pipeline.evaluation.review.previews import preview_paths, previews

OWN_FORMAT = "the original's file format"
_OPENS_IN_A_BROWSER = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|BM")
"""Not WebP, which Chromium does not turn upright."""


class Source(NamedTuple):
    """What is kept of an original while its pages are restored."""

    origin: Origin
    format: FileFormat | None
    linked: bool
    """Whether the review page can show the file itself."""
    whole: bytes | None
    """Its content, if that is to be the copy."""


@dataclass(frozen=True)
class CopyWriter:
    output: Location
    naming: Naming = field(default_factory=Naming)
    compression: Compression = "deflate"
    previews_wanted: Literal["auto", "all", "none"] = "auto"
    links_to_originals: bool = True
    """Whether a page in the output can reach the originals as files."""
    began: str = field(default_factory=lambda: datetime.now(UTC).strftime("%Y-%m-%dT%H%M%SZ"))
    """It names the folder for the copies that this run sets aside."""

    def source(self, origin: Origin, content: bytes, left_as_it_was: bool) -> Source:
        kind = format_of(content)
        linked = self.links_to_originals and bool(_OPENS_IN_A_BROWSER.match(content))
        # Compressing a JPEG again would not leave it as it was.
        whole = content if left_as_it_was and kind == "jpeg" and self.naming.format in ("same", "jpeg") else None
        return Source(origin, kind, linked, whole)

    def _wanted(self, source: Source) -> FileFormat:
        return (source.format or "png") if self.naming.same_format else cast(FileFormat, self.naming.format)

    def previews(
        self, source: Source, before: Page, after: Page, observed: np.ndarray | None
    ) -> tuple[dict[str, bytes], dict[str, Any] | None]:
        if self.previews_wanted == "none":
            return {}, None
        plain = self._wanted(source) in ("png", "jpeg") and after.bits <= 16
        shown = {"before": source.linked and self.previews_wanted == "auto", "after": plain}
        full_size: Any = [side for side, opens in shown.items() if not opens]
        return previews(source.origin.name, before, after, observed, full_size)

    def encoded(self, source: Source, pages: Iterator[PageWithProvenance]) -> Copy:
        copy = encode_copy(pages, self._wanted(source), source.origin, self.compression)
        if source.whole is not None:
            return Copy("jpeg", source.whole, () if source.origin.sidecar is None else ("its sidecar",))
        lost = self.naming.same_format and copy.format != source.format
        return copy._replace(left_out=(*copy.left_out, OWN_FORMAT)) if lost else copy

    def write(self, scan: ImageFile, source: Source, copy: Copy, pictures: Mapping[str, bytes]) -> tuple[str, bool]:
        """Gives the copy's path below the output, and whether an earlier one was set aside."""
        path, images = self.naming.path(scan.id, copy.format, source.format), self.output / IMAGES
        possible = self.naming.possible(scan.id)
        infos = images.filesystem.get_file_info([(images / name).path for name in possible])
        earlier = {name for name, info in zip(possible, infos, strict=True) if info.is_file}
        kept = {name for name in earlier if self._is_worth_keeping(scan, source, copy, name, path)}
        for name in kept:
            # A batch that is tried again finds its own first attempt here.
            if (images / name).exists() and not (aside := self.output / REPLACED / self.began / name).exists():
                (images / name).move(aside)
        try:
            (images / path).write(copy.content)
        except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            raise BadRow(f"an earlier copy or folder is in the way of {IMAGES}/{path}. Move that away") from error
        # A copy in another format would be taken for this one.
        for name in (name for name in earlier if name.casefold() != path.casefold()):
            (images / name).discard()
        if earlier:
            stem = f"{IMAGES}/{restored_stem(scan.id)}"
            for name in {*preview_paths(scan.id), f"{stem}{SPREAD}.png", stem + FLOAT_SPREAD} - set(pictures):
                (self.output / name).discard()
        for name, content in pictures.items():
            (self.output / name).write(content)
        return f"{IMAGES}/{path}", bool(kept)

    def _is_worth_keeping(self, scan: ImageFile, source: Source, copy: Copy, name: str, path: str) -> bool:
        """Whether a file that is there may hold something that the new copy lacks."""
        if scan.earlier is None:
            # Under the copy's own name, it is what a killed job left, or a copy that was cut short.
            return name != path
        found = lineage((self.output / IMAGES / name).sha256(), source.origin.sha256)
        return found != scan.earlier or LeftOut.BROKEN_SIDECAR in copy.left_out

    def write_spread(self, scan: ImageFile, pages: Sequence[np.ndarray]) -> dict[str, Any]:
        """Write each page's spread as a picture and as floats. Gives the record of both files."""
        pictures = (
            PageWithProvenance(Page(picture), f"Standard deviation over the draws. White is {largest:.6g}.")
            for picture, largest in map(spread_map, pages)
        )
        kind, content, _ = encode_copy(pictures, "png")
        stem = f"{IMAGES}/{restored_stem(scan.id)}"
        floats = self._stored(stem + FLOAT_SPREAD, spread_floats(pages))
        return self._stored(stem + SPREAD + SUFFIXES[kind], content) | {"floats": floats}

    def _stored(self, path: str, content: bytes) -> dict[str, Any]:
        (self.output / path).write(content)
        return {"path": path, "sha256": hashlib.sha256(content).hexdigest()}
