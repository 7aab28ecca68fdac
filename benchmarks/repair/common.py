"""Running `scorepipe restore` on some pictures, and the rows of the table that each part gives."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

RESTORE = Path(__file__).parents[2] / "jobs" / "restore.py"


class Row(NamedTuple):
    subject: str
    found: str
    target: str
    met: bool | None
    """None where there is no target."""


class Run(NamedTuple):
    pictures: dict[str, np.ndarray]
    """(H, W, C) or (H, W), as they were stored, by the name of their original."""
    details: dict[str, dict]
    core_seconds: float
    """Of the whole command, its start included, for each picture."""


def read(folder):
    """A folder's pictures by name, as `restored` takes them."""
    return {file.name: np.asarray(Image.open(file)) for file in sorted(Path(folder).iterdir())}


def psnr(picture, truth):
    """Of 8-bit pictures. Equal ones get 99 dB."""
    return float(min(99, -10 * np.log10(np.square(picture / 255 - truth / 255).mean() + 1e-12)))


def restored(pictures, *keys):
    """`pictures` is a folder, or 8-bit arrays by name. `keys` are typed as on the command line."""
    with tempfile.TemporaryDirectory() as scratch:
        scans, output = Path(scratch, "scans"), Path(scratch, "restored")
        if isinstance(pictures, Path):
            scans = pictures
        else:
            scans.mkdir()
            for name, picture in pictures.items():
                Image.fromarray(picture).save(scans / name, "PNG", compress_level=1)
        # In one process and on one core, so that the time is all its own.
        command = [f"input={scans}", f"output={output}", "previews=none", "engine=inline", *keys]
        before = _children_seconds()
        subprocess.run([sys.executable, RESTORE, *command], check=True, stdout=sys.stderr, preexec_fn=_on_one_core)
        seconds = _children_seconds() - before
        rows = pq.read_table(output / "results", columns=["id", "image", "details"]).to_pylist()
        copies = {row["id"]: np.array(Image.open(output / row["image"]["path"])) for row in rows}
    return Run(copies, {row["id"]: json.loads(row["details"]) for row in rows}, seconds / len(rows))


def _on_one_core():
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


def _children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
