"""The files of an input: a file, a folder with all below it, or a pattern."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import PurePath
from typing import Self

from pyarrow.fs import FileInfo, FileSelector, FileType

from pipeline.data.storage.compact import Packed, sorted_on_disk
from pipeline.data.storage.location import Location, printable
from pipeline.errors import Refused

MARKERS = frozenset({"_SUCCESS", "_metadata", "_common_metadata", "_temporary", "_delta_log", "__MACOSX", "@eaDir"})
_FEW_FOLDERS, _MANY_FOLDERS = 8, 10_000
Stamp = tuple[int, int]
"""A file's size, and its modification time in nanoseconds. Both are 0 where they are not known."""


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
