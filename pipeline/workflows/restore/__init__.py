"""Reconstruct the images of an archive, or those of measurements."""

from typing import TYPE_CHECKING, Any

from pipeline.workflows.restore.config import RestoreConfig

if TYPE_CHECKING:
    from pipeline.workflows.restore.job import restore

__all__ = ["RestoreConfig", "restore"]


def __getattr__(name: str) -> Any:
    """Import the job on first use. It imports Ray, which `--help` need not wait for."""
    if name != "restore":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pipeline.workflows.restore.job import restore

    return restore
