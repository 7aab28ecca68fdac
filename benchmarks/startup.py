"""How long small jobs take, against another checkout: python -m benchmarks.startup OTHER

OTHER is a folder that holds the commit to compare with. The exit code is 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from PIL import Image

from tests.support import ROOT, photograph, with_noise

RESTORE = ["input=scan.png", "output=out"]
JOBS = {
    "one 256-pixel file, in a new folder": (RESTORE, 1 / 3),
    "a rerun with nothing to do": (RESTORE, 1 / 4),
    "restore --help": (["--help"], 1 / 2),
}


def seconds(checkout):
    """Of each job, as a whole process."""
    with tempfile.TemporaryDirectory() as folder:
        Image.fromarray(with_noise(photograph(256, 256), 20)).save(f"{folder}/scan.png")
        for arguments, _ in JOBS.values():
            command, began = [sys.executable, checkout / "jobs" / "restore.py", *arguments], time.perf_counter()
            environment = os.environ | {"PYTHONPATH": str(checkout)}
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
            yield time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options, met = parser.parse_args(), []
    rounds = [[list(seconds(each)) for each in (options.other.resolve(), ROOT)] for _ in range(options.rounds)]
    for index, (name, (_, target)) in enumerate(JOBS.items()):
        other, ours = (median(each[side][index] for each in rounds) for side in (0, 1))
        met.append(ours <= target * other)
        print(f"{name}: {ours:.1f} s against {other:.1f}, or {ours / other:.2f} (target: {target:.2f})")
    sys.exit(0 if all(met) else "A target is missed.")


if __name__ == "__main__":
    main()
