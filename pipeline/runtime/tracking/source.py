"""The git commit and the pip requirement of this installation, which MLflow's records name."""

import json
import os
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import Any

from pipeline.runtime.console import without_credentials
from pipeline.version import __version__


def _git_origin() -> dict[str, Any] | None:
    """pip's record of the repository and the commit (PEP 610), if it installed scorepipe from git."""
    with suppress(PackageNotFoundError):
        record = json.loads(distribution("scorepipe").read_text("direct_url.json") or "{}")
        return record if record.get("vcs_info", {}).get("vcs") == "git" else None
    return None


def source_commit() -> str | None:
    """From SCOREPIPE_COMMIT, else from the checkout that this runs from, else from pip's record."""
    if given := os.environ.get("SCOREPIPE_COMMIT"):
        return given
    # Only this folder counts: an installed copy may well lie inside some other repository.
    repository = Path(__file__).parents[3] / ".git"
    if repository.exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(repository.parent), "rev-parse", "HEAD"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    origin = _git_origin()
    return origin["vcs_info"]["commit_id"] if origin else None


def own_requirement() -> str:
    """The line of a requirements.txt that installs this scorepipe."""
    if origin := _git_origin():
        url = origin["url"] if origin["url"].startswith("ssh://") else without_credentials(origin["url"])
        return f"scorepipe @ git+{url}@{origin['vcs_info']['commit_id']}"
    return f"scorepipe=={__version__}"
