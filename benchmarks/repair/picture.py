"""python -m benchmarks.repair.picture DATA docs/images/archive.jpg: the README's two portraits, before and after."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.repair.common import restored

HEIGHT = 270


def main(data, file):
    names = "David_Hilbert.png", "Old_Tom_Morris.png"
    before = {name: np.asarray(Image.open(data / "degraded" / name).convert("L")) for name in names}
    after = restored(before, "repair=all").pictures
    pictures = [
        np.pad(each[name][:HEIGHT], ((0, 0), (3, 3)), constant_values=255) for name in names for each in (before, after)
    ]
    Image.fromarray(np.hstack(pictures)).save(file, quality=97)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
