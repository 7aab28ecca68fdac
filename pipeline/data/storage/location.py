"""Files and folders, local or behind any URI that pyarrow opens."""

import fnmatch
import glob
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Self
from urllib.parse import quote

import pyarrow as pa
from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem

from pipeline.errors import Refused

MARKERS = frozenset({"_SUCCESS", "_metadata", "_common_metadata", "_temporary", "_delta_log", "__MACOSX", "@eaDir"})
_ODD_BYTE = re.compile("[\udc80-\udcff]")
_SCRATCH = ".scorepipe-writing-"
_URI = re.compile(r"(?P<host>[^:]*://[^/?]*)(?P<path>[^?]*)(?P<options>.*)", re.DOTALL)
_OPTIONS = re.compile(r"(?:[?&]\w+=[^&#]*)*")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")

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

    def write(self, content: bytes | pa.Buffer) -> None:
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
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch.path, self.path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from error
        finally:
            scratch.discard()

    def _upload(self, content: bytes | pa.Buffer) -> None:
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            stream.write(content)

    def discard(self) -> None:
        """Remove this file, if it is there."""
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path)

    def sweep(self) -> None:
        """Remove what killed writers left in this folder."""
        for child in self.children():
            if child.name.startswith(_SCRATCH):
                child.discard()

    def remove(self) -> None:
        (self.filesystem.delete_file if self.is_file() else self.filesystem.delete_dir)(self.path)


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
    names: list[str]
    hidden: int = 0
    """How many more there are, with a name that starts with a dot or is a marker."""

    def in_utf8(self) -> Self:
        for name in (name for name in self.names if printable(name) != name):
            raise Refused(f"{self.root / printable(name)} has a name that is not UTF-8. Rename it.")
        return self


def printable(name: str) -> str:
    """Old disks hold names that are not UTF-8. Their odd bytes become %E9 and the like."""
    return _ODD_BYTE.sub(lambda found: f"%{ord(found[0]) - 0xDC00:02X}", name)


def files_below(root: Location) -> list[str]:
    """Their paths below it.

    A broken link counts, since in a dataset of links, such as DVC's, it is a file that was never fetched.
    """
    return list(file_sizes(root)) if root.scheme else [name for name, _ in _local_files(root.path)]


def file_sizes(root: Location) -> dict[str, int]:
    """The size of each file, by its path below `root`."""
    if not root.scheme:
        return {name: entry.stat().st_size for name, entry in _local_files(root.path) if os.path.exists(entry)}
    infos = root.filesystem.get_file_info(FileSelector(root.path, recursive=True, allow_not_found=True))
    return {info.path.removeprefix(root.path).lstrip("/"): info.size for info in infos if info.type == FileType.File}


def _local_files(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Links are followed, but for those that lead back up the tree. pyarrow would loop on them."""
    real = os.path.realpath(folder)
    if not os.path.isdir(real) or any(PurePath(each).is_relative_to(real) for each in above):
        return
    for entry in list(os.scandir(folder)):
        if (entry.is_symlink() and not os.path.exists(entry)) or entry.is_file():
            yield prefix + entry.name, entry
        elif entry.is_dir():
            yield from _local_files(entry.path, f"{prefix}{entry.name}/", (*above, real))


def _candidates(root: Location, pattern: str) -> list[str]:
    """The files below `root` that may match. Folders whose names rule that out are not listed."""
    start = re.split(r"[*?[]", pattern, maxsplit=1)[0]
    if not start:
        return files_below(root)
    if root.scheme:
        infos = root.filesystem.get_file_info(FileSelector(root.path))
        entries = [(info.base_name, info.type == FileType.Directory) for info in infos]
    else:
        entries = [(each.name, os.path.isdir(each)) for each in os.scandir(root.path) if each.name.startswith(start)]
    names = []
    for name, is_folder in entries:
        if name.startswith(start):
            names += [f"{name}/{each}" for each in _candidates(root / name, "*")] if is_folder else [name]
    return names


def list_input(source: Location, without: Location | None = None, key: str = "input") -> Listing:
    """A file, a folder with all below it, or a pattern such as `data/train-*`. `without` is the job's own output."""
    if source.is_file():
        return Listing(source.parent, [source.name])
    root, pattern = source, "*"
    if not source.exists():
        while glob.has_magic(root.path) and not root.exists():
            root = root.parent
        if root == source or not root.exists() or root.is_file():
            raise Refused(f"{key} {source} does not exist. Check its spelling, and the directory that the job runs in.")
        pattern = source.path.removeprefix(root.path).lstrip("/")
    inside = without is not None and root.holds(without)
    names, others = [], 0
    for name in _candidates(root, pattern):
        hidden = any(part.startswith(".") or part in MARKERS for part in name.split("/"))
        ours = inside and without is not None and without.holds(root / name)
        matches = fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, pattern + "/*")
        if matches and not ours:
            names += [] if hidden else [name]
            others += hidden
    if not names:
        raise Refused(f"{key} {source} holds no files. Give a file, a folder, or a pattern that matches some.")
    return Listing(root, sorted(names), others)
