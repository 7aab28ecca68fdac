"""The files of a model, on disk or on the Hugging Face Hub."""

import logging
import os
import posixpath
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import Refused
from pipeline.networks.extras import import_extra
from pipeline.settings import MAX_JSON_BYTES

HUB_TIMEOUT_SECONDS = 10
MAX_WEIGHTS_BYTES = 2**34


def check_file_size(name: str, size: int) -> None:
    """Before a model's file is read, which is done whole."""
    limit = MAX_JSON_BYTES if name.endswith(".json") else MAX_WEIGHTS_BYTES
    if size > limit:
        raise Refused(f"{name} has {size:,} bytes, and the limit is {limit:,}. Use another model.")


@dataclass(frozen=True)
class Folder:
    """Its files go by their paths from it, which may start with `..`."""

    source: str
    root: Path
    commit: str | None = None
    remote: frozenset[str] = field(default_factory=frozenset)
    """All files of the repository, if the Hub has answered."""
    inside: str = ""
    """This folder's path in its repository."""

    def _in_repository(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.inside, name))

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self.root / name))

    def has(self, name: str) -> bool:
        if self.commit and self._in_repository(name).startswith("../"):
            return False
        return self._in_repository(name) in self.remote or os.path.isfile(self._path(name))

    def first(self, *names: str) -> str | None:
        return next((name for name in names if self.has(name)), None)

    def names(self, subfolder: str) -> list[str]:
        place = self._in_repository(subfolder)
        remote = {posixpath.basename(name) for name in self.remote if (posixpath.dirname(name) or ".") == place}
        return sorted(remote | {file.name for file in self._path(subfolder).glob("*") if file.is_file()})

    def address(self, name: str) -> str:
        """A file's name as `model` takes it."""
        if not self.commit:
            return str(self._path(name))
        repo, revision, _ = _parse(self.source)
        return f"hf://{repo}{f'@{revision}' if revision else ''}:{self._in_repository(name)}"

    def remedy(self, otherwise: str) -> str:
        """What to do about a file that is missing."""
        offline = self.commit and not self.remote
        return "Only the cache was read: load it once with the Hub in reach." if offline else otherwise

    def read(self, name: str) -> bytes:
        path, stored = self._path(name), self._in_repository(name)
        if stored in self.remote and not path.is_file():
            with hub_errors(self.source):
                import_extra("huggingface_hub").hf_hub_download(_parse(self.source)[0], stored, revision=self.commit)
        try:
            check_file_size(self.address(name), path.stat().st_size)
            return path.read_bytes()
        except OSError as error:
            raise Refused(f"{self.address(name)} cannot be read: {error.strerror}. Check the file.") from error


def hub_path(source: str) -> str:
    """The PATH of `hf://owner/repo@revision:PATH`, which may be empty."""
    return _parse(source)[2]


def hub_folder(source: str, inside: str, descriptions: tuple[str, ...]) -> Folder:
    """A folder in one commit of `hf://owner/repo@revision`. The `descriptions` come at once, the rest when read."""
    repo, revision, _ = _parse(source)
    hub = import_extra("huggingface_hub")
    with hub_errors(source):
        try:
            info = hub.model_info(repo, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
        except Exception as unanswered:
            try:
                root = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
            except FileNotFoundError:
                raise unanswered from None
            return Folder(source, root / inside, root.name, inside=inside)
        names = frozenset(file.rfilename for file in info.siblings)
        found = [path for name in descriptions if (path := posixpath.join(inside, name)) in names]
        if not found:
            return Folder(source, Path(os.devnull))
        # Downloading by the revision's name records its commit, which is how an offline run finds it.
        # Files are asked for one by one, because mirrors of the Hub may not list a repository's tree.
        root = Path(hub.hf_hub_download(repo, found[0], revision=revision)).parents[found[0].count("/")]
        for name in found[1:]:
            hub.hf_hub_download(repo, name, revision=root.name)
        return Folder(source, root / inside, root.name, names, inside)


def _parse(source: str) -> tuple[str, str | None, str]:
    match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)/?(?:@(\w[\w./-]*))?(?::(\w[\w./-]*))?", source, re.IGNORECASE)
    if match is None or ".." in source:
        raise Refused(
            f"model {source} does not name a Hub model. Write hf://owner/repo or hf://owner/repo@revision, "
            "followed by :PATH for a folder or a file in it."
        )
    return match[1], match[2], posixpath.normpath(match[3]) if match[3] else ""


@contextmanager
def hub_errors(source: str) -> Iterator[None]:
    """Silence the Hub's client, and put its faults in one line."""
    errors, utils = import_extra("huggingface_hub.errors"), import_extra("huggingface_hub.utils")
    logger = logging.getLogger("huggingface_hub")
    level, had_bars = logger.level, not utils.are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):
        logger.setLevel(logging.CRITICAL)
        utils.disable_progress_bars()
        try:
            yield
        except errors.RevisionNotFoundError as error:
            raise Refused(f"model {source}: the Hub has no such revision. Give a branch, a tag or a commit.") from error
        except errors.OfflineModeIsEnabled as error:
            raise Refused(f"model {source} is not cached, and HF_HUB_OFFLINE is set. Unset it for one run.") from error
        except Exception as error:  # The client lets its HTTP library's errors through, and changes that library.
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise Refused(
                    f"model {source} is not on the Hub, or is private or gated. Check its spelling, or set HF_TOKEN."
                ) from error
            cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
            raise Refused(
                f"model {source} is not cached and cannot be downloaded ({cause}). Check the network, or give a folder."
            ) from error
        finally:
            logger.setLevel(level)
            if had_bars:
                utils.enable_progress_bars()
