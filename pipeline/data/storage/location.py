"""Files and folders, local or behind any URI that pyarrow opens."""

import hashlib
import os
import posixpath
import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import IO, Self, TypeAlias
from urllib.parse import quote

import pyarrow as pa
from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem

from pipeline.errors import Refused

_ODD_BYTE = re.compile("[\udc80-\udcff]")
_SCRATCH = ".scorepipe-writing-"
_URI = re.compile(r"(?P<host>[^:]*://[^/?]*)(?P<path>[^?]*)(?P<options>.*)", re.DOTALL)
_OPTIONS = re.compile(r"(?:[?&]\w+=[^&#]*)*")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")

MAX_NAME_BYTES = 255

Content: TypeAlias = bytes | memoryview | pa.Buffer | IO[bytes]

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


def printable(name: str) -> str:
    """Old disks hold names that are not UTF-8. Their odd bytes become %E9 and the like."""
    return name if name.isascii() else _ODD_BYTE.sub(lambda found: f"%{ord(found[0]) - 0xDC00:02X}", name)


def is_scratch(name: str) -> bool:
    """Whether a writer that was killed left this file."""
    return _SCRATCH in name and posixpath.basename(name).startswith(_SCRATCH)
