"""WebDataset shards: uncompressed tars whose neighbouring members share a key, as in 0001.jpg and 0001.cls.

Members are read in place, and never extracted.
"""

import io
import itertools
import posixpath
import re
import tarfile
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.data.images.codec import MAX_FILE_BYTES, Unreadable, has_image_extension, too_large
from pipeline.data.storage.listing import MARKERS
from pipeline.data.storage.location import Location
from pipeline.errors import Refused

RUN_SAMPLES, RUN_BYTES = 256, 2**20
"""Training mixes runs, so short ones mix a sorted shard well. One read of object storage fetches about this much."""
MAX_HEADER_BYTES = 2**16
MAX_PADDING_BYTES = 2**22
MAX_CLASS_BYTES = 1024

UNPACK = "Only uncompressed shards can be read in parts: decompress it to a .tar, as gunzip does."
_COMPRESSED_NAME = re.compile(r"\.(?:tar\.(?:gz|bz2|xz|zstd?|lz4)|tgz|tbz2?|txz|tzst)\Z", re.IGNORECASE)
_COMPRESSED_HEAD = re.compile(rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18")


class Index(NamedTuple):
    runs: list[tuple[int, int]]
    """The byte at which each run of samples starts, and how many it has."""
    left_out: int
    """Images beside the one of their sample, such as masks."""


class _Member(NamedTuple):
    path: str
    start: int
    """Of its first header."""
    info: tarfile.TarInfo

    @property
    def key(self) -> str:
        folder, name = posixpath.split(self.path)
        return posixpath.join(folder, name.partition(".")[0])


class _Sample(NamedTuple):
    first: _Member
    images: list[_Member]
    """Its own comes first: 0001.jpg before 0001.mask.png."""
    label: _Member | None


class _Shard(io.BufferedReader):
    """tarfile reads as much as a header claims for a long name or a sparse map, so it gets an allowance."""

    allowance: int | None = None

    def __init__(self, file: Location) -> None:
        stream = file.open()
        # On object storage, each read is a request.
        super().__init__(stream, 2**20 if file.scheme else 2**13)
        self.file, self.size = file, stream.size()

    def read(self, size: int | None = -1, /) -> bytes:
        if self.allowance is not None:
            if size is None or not 0 <= size <= self.allowance:
                raise tarfile.ReadError(f"a member's headers pass the limit of {MAX_HEADER_BYTES:,} bytes")
            self.allowance -= size
        return super().read(size)

    def at(self, start: int, size: int) -> bytes:
        self.seek(start)
        return self.read(size)

    def damaged(self, cause: object) -> Refused:
        if _COMPRESSED_HEAD.match(self.at(0, 16)):
            return Refused(f"{self.file} is compressed. {UNPACK}")
        return Refused(f"{self.file} is truncated or is not a tar ({cause}). Copy it again, or move it away.")

    def header(self, start: int) -> tuple[tarfile.TarInfo, int]:
        """The member that starts here, and where it ends."""
        self.seek(start)
        self.allowance = MAX_HEADER_BYTES
        try:
            # One TarFile for all would keep every header that it has seen.
            with tarfile.TarFile(fileobj=self, encoding="utf-8", errors="backslashreplace") as tar:
                info, end = tar.next(), tar.offset
        except (tarfile.TarError, ValueError, IndexError, OverflowError) as error:
            self.allowance = None
            raise self.damaged(f"at byte {start:,}: {error!s:.100}") from error
        self.allowance = None
        if info is None or info.size < 0 or end <= start:
            raise self.damaged(f"at byte {start:,}: invalid header")
        if end > self.size or (info.isreg() and not info.issparse() and info.offset_data + info.size > end):
            raise self.damaged(f"it ends inside {info.name!r:.200}")
        return info, end

    def members(self, start: int) -> Iterator[_Member]:
        """Zeros end an archive, but another may follow. tarfile by itself takes any damage for the end."""
        zeros = 0
        while start < self.size:
            if not any(block := self.at(start, tarfile.BLOCKSIZE)):
                start, zeros = start + len(block), zeros + len(block)
                if zeros > MAX_PADDING_BYTES:
                    raise self.damaged(f"it holds only zeros from byte {start - zeros:,}, as unfinished downloads do")
                continue
            info, end = self.header(start)
            if info.name.startswith("/") or ".." in info.name.split("/"):
                raise Refused(
                    f"{self.file}: the member {info.name!r:.200} climbs out of the archive. "
                    "Pack it again with relative names, or move it away."
                )
            path = posixpath.normpath(info.name)
            if not info.isdir() and not any(part.startswith(".") or part in MARKERS for part in path.split("/")):
                yield _Member(path, start, info)
            start, zeros = end, 0
        if zeros < tarfile.BLOCKSIZE:
            raise self.damaged("its end marker is missing")

    def samples(self, start: int) -> Iterator[_Sample]:
        wanted = (each for each in self.members(start) if has_image_extension(each.path) or _is_class(each))
        for _, group in itertools.groupby(wanted, lambda member: member.key):
            members = list(group)
            images = sorted((each for each in members if not _is_class(each)), key=lambda each: each.path.count("."))
            yield _Sample(members[0], images, next(filter(_is_class, members), None))

    def content(self, member: _Member) -> bytes:
        if fault := _fault(member):
            return Unreadable(f"it is {fault}")
        if member.info.size > MAX_FILE_BYTES:
            return too_large(member.info.size)
        return self.at(member.info.offset_data, member.info.size)


def is_tar(name: str) -> bool:
    return name.lower().endswith(".tar")


def is_compressed_tar(name: str) -> bool:
    return _COMPRESSED_NAME.search(name) is not None


def _is_class(member: _Member) -> bool:
    return member.path.lower().endswith(".cls")


def _fault(member: _Member) -> str | None:
    if member.info.issparse():
        return "a sparse member. Pack the shard without --sparse"
    if not member.info.isreg():
        return "a link or a device, not a file. Pack the shard with --dereference --hard-dereference"
    return None


def index_tar(file: Location) -> Index:
    """One pass over a shard's headers, which refuses a damaged one before any work starts."""
    runs: list[tuple[int, int]] = []
    keys, left_out = set(), 0
    with _Shard(file) as shard:
        for first, images, _ in shard.samples(0):
            if first.key in keys:
                raise Refused(
                    f"{file}: {first.path!r:.200} lies apart from an earlier member with its key. "
                    "Pack each sample's files together, and once: tar --sort=name does."
                )
            keys.add(first.key)
            if not images:
                continue
            if not runs or runs[-1][1] >= RUN_SAMPLES or first.start - runs[-1][0] >= RUN_BYTES:
                runs.append((first.start, 0))
            runs[-1] = runs[-1][0], runs[-1][1] + 1
            left_out += len(images) - 1
    return Index(runs, left_out)


def read_samples(file: Location, start: int, count: int) -> Iterator[tuple[str, bytes, str | int | None]]:
    """The path, content and class of each image in a run."""
    with _Shard(file) as shard:
        for _, images, label in itertools.islice((each for each in shard.samples(start) if each.images), count):
            image = images[0]
            if label is None:
                yield image.path, shard.content(image), None
            elif _fault(label) or label.info.size > MAX_CLASS_BYTES:
                fault = _fault(label) or f"past the limit of {MAX_CLASS_BYTES:,} bytes. Write only the class in it"
                yield image.path, Unreadable(f"its .cls is {fault}"), None
            else:
                text = shard.content(label).decode("utf-8-sig", "backslashreplace").strip()
                yield image.path, shard.content(image), int(text) if re.fullmatch(r"-?\d{1,18}", text) else text or None
