"""Files and folders, local or behind any URI that pyarrow opens."""

import fnmatch
import glob
import hashlib
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import PurePath
from typing import IO, Self, TypeAlias
from urllib.parse import quote

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from pipeline.data.storage.compact import Packed, sorted_on_disk
from pipeline.errors import Refused

MARKERS = frozenset({"_SUCCESS", "_metadata", "_common_metadata", "_temporary", "_delta_log", "__MACOSX", "@eaDir"})
_ODD_BYTE = re.compile("[\udc80-\udcff]")
_SCRATCH = ".scorepipe-writing-"
_URI = re.compile(r"(?P<host>[^:]*://[^/?]*)(?P<path>[^?]*)(?P<options>.*)", re.DOTALL)
_OPTIONS = re.compile(r"(?:[?&]\w+=[^&#]*)*")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")

MAX_NAME_BYTES = 255
_FEW_FOLDERS, _MANY_FOLDERS = 8, 10_000

Content: TypeAlias = bytes | memoryview | pa.Buffer | IO[bytes]
Stamp = tuple[int, int]
"""A file's size, and its modification time in nanoseconds. Both are 0 where they are not known."""

CONCURRENT_REQUESTS = 64
# pyarrow's S3 client opens as many connections as there are threads in this pool, which starts them only for work.
pa.set_io_thread_count(max(CONCURRENT_REQUESTS, pa.io_thread_count()))


@dataclass(frozen=True)
class Location:
    filesystem: FileSystem = field(compare=False)
    path: str
    scheme: str = ""
    """Empty for a local path."""

    @classmethod
    def parse(cls, text: str, key: str) -> Self:
        """A local path becomes absolute, since workers run in another directory."""
        if "://" not in text:
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))
        scheme = text.partition("://")[0].lower()
        try:
            filesystem, path = FileSystem.from_uri(_encoded(text, key))
        except UnicodeDecodeError as error:
            raise Refused(f"{key} has a % that is taken for the start of an escape. In a name, write %25.") from error
        except pa.ArrowException as error:
            raise Refused(
                f"{key} is a {scheme}:// URI that pyarrow cannot open. Give a path, s3:// or gs://."
            ) from error
        return cls(filesystem, path.rstrip("/"), "" if scheme == "file" else scheme)

    def __str__(self) -> str:
        """Without the credentials and options that its URI may have held."""
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return replace(self, path=posixpath.dirname(self.path))

    def exists(self) -> bool:
        return self.filesystem.get_file_info(self.path).type != FileType.NotFound

    def is_file(self) -> bool:
        return self.filesystem.get_file_info(self.path).type == FileType.File

    def holds(self, other: "Location") -> bool:
        """Whether `other` is this, or lies below it."""
        return self.scheme == other.scheme and (other.path + "/").startswith(self.path.rstrip("/") + "/")

    def real(self) -> Self:
        """With symbolic links followed."""
        return self if self.scheme else replace(self, path=os.path.realpath(self.path))

    def children(self) -> list[Self]:
        infos = self.filesystem.get_file_info(FileSelector(self.path, allow_not_found=True))
        return [replace(self, path=path) for path in sorted(info.path for info in infos)]

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path if self.scheme else os.fsencode(self.path))

    def read(self, count: int | None = None) -> bytes:
        with self.open() as file:
            return file.read(count)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        with self.open() as file:
            while part := file.read_buffer(2**23):
                digest.update(part)
        return digest.hexdigest()

    def write(self, content: Content) -> None:
        """All or nothing: a reader never sees half a file. Object stores give that by themselves."""
        if self.scheme:
            # In a thread, where Ctrl-C cannot fall between opening and writing: closing would store an empty object.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._upload, content).result()
            return
        os.makedirs(self.parent.path, exist_ok=True)
        scratch = self.parent / f"{_SCRATCH}{uuid.uuid4().hex}.tmp"
        try:
            with open(scratch.path, "wb") as file:
                _copy(content, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch.path, self.path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from error
        finally:
            scratch.discard()

    def _upload(self, content: Content) -> None:
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            _copy(content, stream)

    def move(self, target: "Location") -> None:
        if not self.scheme:
            os.makedirs(target.parent.path, exist_ok=True)
        self.filesystem.move(self.path, target.path)

    def discard(self) -> None:
        """Remove this file, if it is there."""
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path)

    def sweep(self) -> None:
        """Remove what killed writers left in this folder."""
        for child in self.children():
            if is_scratch(child.name):
                child.discard()

    def remove(self) -> None:
        (self.filesystem.delete_file if self.is_file() else self.filesystem.delete_dir)(self.path)


def _copy(content: Content, file: IO[bytes]) -> None:
    if isinstance(content, bytes | memoryview | pa.Buffer):
        file.write(content)
    else:
        shutil.copyfileobj(content, file)


def _encoded(uri: str, key: str) -> str:
    """Users type a path as their store shows it, with any spaces, accents and #. What is percent-encoded stays so."""
    parts = _URI.fullmatch(uri)
    if not parts or "#" in parts["host"]:
        raise Refused(f"{key} is not a URI such as s3://bucket/folder. In a password, write # as %23.")
    if not _OPTIONS.fullmatch(parts["options"]):
        raise Refused(f"{key} has a ?, which in a URI starts options such as ?region=eu-west-1. In a name, write %3F.")
    return parts["host"] + quote(os.fsencode(_LONE_PERCENT.sub("%25", parts["path"])), safe="/%") + parts["options"]


@dataclass(frozen=True)
class Listing:
    """The files of an input, by their sorted paths below `root`."""

    root: Location
    names: Sequence[str]
    hidden: int = 0
    """How many more there are, with a name that starts with a dot or is a marker."""
    stamps: Sequence[Stamp] | None = None
    one_file: bool = False
    """Whether the input was the path of a file."""

    def files(self) -> Iterator[tuple[str, Stamp]]:
        return zip(self.names, self.stamps or repeat((0, 0)), strict=False)

    def where(self, keep: Callable[[str], bool]) -> Self:
        return self._of(each for each in self.files() if keep(each[0]))

    def _of(self, files: Iterator[tuple[str, Stamp]]) -> Self:
        names, stamps = Packed[str](), Packed[Stamp]()
        for name, stamp in files:
            names.append(name)
            stamps.append(stamp)
        return replace(self, names=names, stamps=stamps)

    def in_utf8(self) -> Self:
        for name in (name for name in self.names if printable(name) != name):
            raise Refused(f"{self.root / printable(name)} has a name that is not UTF-8. Rename it.")
        return self


def printable(name: str) -> str:
    """Old disks hold names that are not UTF-8. Their odd bytes become %E9 and the like."""
    return name if name.isascii() else _ODD_BYTE.sub(lambda found: f"%{ord(found[0]) - 0xDC00:02X}", name)


def is_scratch(name: str) -> bool:
    """Whether a writer that was killed left this file."""
    return _SCRATCH in name and posixpath.basename(name).startswith(_SCRATCH)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name or not MARKERS.isdisjoint(name.split("/"))


def files_below(root: Location, stamped: bool = False) -> Iterator[tuple[str, Stamp]]:
    """Their paths below it, in any order. On a disk their stamps cost a call each, and are found only if `stamped`.

    A broken link counts, since in a dataset of links, such as DVC's, it is a file that was never fetched.
    """
    if root.scheme:
        return ((info.path.removeprefix(root.path).lstrip("/"), _stamp(info)) for info in _objects(root))
    return ((name, _local_stamp(entry) if stamped else (0, 0)) for name, entry in _local_files(root.path))


def _stamp(info: FileInfo) -> Stamp:
    return info.size or 0, info.mtime_ns or 0


def _local_stamp(file: os.DirEntry[str] | str) -> Stamp:
    try:
        status = os.stat(file)
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


def _objects(root: Location) -> Iterator[FileInfo]:
    """Folder by folder, since pyarrow gives a listing only whole, at hundreds of bytes a file."""

    def listed(path: str, recursive: bool = True) -> list[FileInfo]:
        return root.filesystem.get_file_info(FileSelector(path, recursive=recursive, allow_not_found=True))

    infos = listed(root.path, recursive=False)
    folders = [info.path for info in infos if info.type == FileType.Directory]
    if len(folders) > _MANY_FOLDERS:
        infos, folders = listed(root.path), []
    yield from (info for info in infos if info.type == FileType.File)
    if len(folders) <= _FEW_FOLDERS:
        yield from (info for folder in folders for info in _objects(replace(root, path=folder)))
        return
    with ThreadPoolExecutor(2 * _FEW_FOLDERS) as threads:
        for start in range(0, len(folders), 2 * _FEW_FOLDERS):
            for infos in threads.map(listed, folders[start : start + 2 * _FEW_FOLDERS]):
                yield from (info for info in infos if info.type == FileType.File)


def _local_files(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Links are followed, but for those that lead back up the tree. pyarrow would loop on them."""
    real = os.path.realpath(folder)
    if not os.path.isdir(real) or any(PurePath(each).is_relative_to(real) for each in above):
        return
    folders = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if (entry.is_symlink() and not os.path.exists(entry)) or entry.is_file():
                yield prefix + entry.name, entry
            elif entry.is_dir():
                folders.append(entry.name)
    for name in folders:
        yield from _local_files(os.path.join(folder, name), f"{prefix}{name}/", (*above, real))


def _candidates(root: Location, pattern: str, stamped: bool) -> Iterator[tuple[str, Stamp]]:
    """The files below `root` that may match. Folders whose names rule that out are not listed."""
    start = re.split(r"[*?[]", pattern, maxsplit=1)[0]
    if not start:
        yield from files_below(root, stamped)
        return
    entries: Iterator[tuple[str, bool, Stamp]]
    if root.scheme:
        infos = root.filesystem.get_file_info(FileSelector(root.path))
        entries = ((info.base_name, info.type == FileType.Directory, _stamp(info)) for info in infos)
    else:
        found = (each for each in os.scandir(root.path) if each.name.startswith(start))
        entries = ((each.name, os.path.isdir(each), _local_stamp(each)) for each in found)
    for name, is_folder, stamp in entries:
        if name.startswith(start) and is_folder:
            yield from ((f"{name}/{inner}", own) for inner, own in files_below(root / name, stamped))
        elif name.startswith(start):
            yield name, stamp


def list_input(source: Location, without: Location | None = None, key: str = "input", stamped: bool = False) -> Listing:
    """A file, a folder with all below it, or a pattern such as `data/train-*`. `without` is the job's own output."""
    if (info := source.filesystem.get_file_info(source.path)).type == FileType.File:
        return Listing(source.parent, [source.name], stamps=[_stamp(info)], one_file=True)
    root, pattern = source, "*"
    if not source.exists():
        while glob.has_magic(root.path) and not root.exists():
            root = root.parent
        if root == source or not root.exists() or root.is_file():
            raise Refused(f"{key} {source} does not exist. Check its spelling, and the directory that the job runs in.")
        pattern = source.path.removeprefix(root.path).lstrip("/")
    ours = (without.path + "/").removeprefix(root.path).lstrip("/") if without and root.holds(without) else None
    matches = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '/*')}").match
    hidden = 0

    def shown() -> Iterator[tuple[str, Stamp]]:
        nonlocal hidden
        for name, stamp in _candidates(root, pattern, stamped):
            if matches(name) and (ours is None or not name.startswith(ours)):
                if is_hidden(name):
                    hidden += 1
                else:
                    yield name, stamp

    listing = Listing(root, [])._of(sorted_on_disk(shown()))
    if not listing.names:
        raise Refused(f"{key} {source} holds no files. Give a file, a folder, or a pattern that matches some.")
    return replace(listing, hidden=hidden)
