"""The files of a model, on disk or on the Hugging Face Hub."""

import logging
import os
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
    source: str
    root: Path
    commit: str | None = None
    remote: frozenset[str] = field(default_factory=frozenset)

    def has(self, name: str) -> bool:
        return name in self.remote or (self.root / name).is_file()

    def first(self, *names: str) -> str | None:
        return next((name for name in names if self.has(name)), None)

    def read(self, name: str) -> bytes:
        path = self.root / name
        if name in self.remote and not path.is_file():
            with hub_errors(self.source):
                import_extra("huggingface_hub").hf_hub_download(_parse(self.source)[0], name, revision=self.commit)
        try:
            check_file_size(f"{self.source}/{name}", path.stat().st_size)
            return path.read_bytes()
        except OSError as error:
            raise Refused(f"{self.source}/{name} cannot be read: {error.strerror}. Check the file.") from error


def hub_folder(source: str, descriptions: tuple[str, ...]) -> Folder:
    """One commit of `hf://owner/repo@revision`. The `descriptions` come at once, and weights when they are read."""
    repo, revision = _parse(source)
    hub = import_extra("huggingface_hub")
    with hub_errors(source):
        try:
            info = hub.model_info(repo, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
        except Exception as unanswered:
            try:
                root = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
            except FileNotFoundError:
                raise unanswered from None
            return Folder(source, root, root.name)
        names = frozenset(file.rfilename for file in info.siblings)
        found = [name for name in descriptions if name in names]
        if not found:
            return Folder(source, Path(os.devnull))
        # Downloading by the revision's name records its commit, which is how an offline run finds it.
        # Files are asked for one by one, because mirrors of the Hub may not list a repository's tree.
        root = Path(hub.hf_hub_download(repo, found[0], revision=revision)).parents[found[0].count("/")]
        for name in found[1:]:
            hub.hf_hub_download(repo, name, revision=root.name)
        return Folder(source, root, root.name, names)


def _parse(source: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)/?(?:@(\w[\w./-]*))?", source, re.IGNORECASE)
    if match is None or ".." in source:
        raise Refused(f"model {source} does not name a Hub model. Write hf://owner/repo or hf://owner/repo@revision.")
    return match[1], match[2]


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
