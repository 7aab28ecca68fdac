"""What a nightly `restore` costs: python -m benchmarks.nightly [--released FOLDER] [--files 1000000]

With --released, which holds the first release: a rerun with nothing to do on 2 GB of scans, by each.
With --files: the driver's memory at a fifth of that many files and at all, in a first run and in a rerun.
The exit code is 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile
from PIL import Image

from pipeline.data.datasets.image_folder import find_archive
from pipeline.data.results.stamps import Stamps
from pipeline.data.results.store import RowStore
from pipeline.data.storage.listing import list_input
from pipeline.data.storage.location import Location
from tests.support import ROOT, photograph, with_noise

SCAN_BYTES, MOST_TIME = 2 * 10**9, 0.1
FILES, MOST_BYTES = 10**7, 2 * 10**9
IN_A_FOLDER = 1000


def restore(checkout, folder, *settings):
    """Its seconds, and the driver's peak resident bytes."""
    command = [sys.executable, checkout / "jobs" / "restore.py", "input=scans", "output=out", *settings]
    began, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(checkout)}
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} ended with {status}")
    return time.perf_counter() - began, 1024 * usage.ru_maxrss


def rerun_time(released, folder):
    """6-megapixel TIFFs. They are copied with `strength=0`, which takes minutes less and leaves the same rerun."""
    picture = with_noise(np.asarray(Image.fromarray(photograph(320, 480)).resize((3000, 2000))), 5)
    (folder / "scans").mkdir()
    for number in range(-(-SCAN_BYTES // picture.nbytes)):
        tifffile.imwrite(folder / "scans" / f"{number:04}.tif", np.roll(picture, number, axis=1))
    restore(ROOT, folder, "strength=0", "model=builtin:photo@1", "previews=none", "engine=inline")
    jobs = {released: ["strength=0"], ROOT: ["strength=0", "recheck=false"]}
    # The first round lets each bring MLflow up to date.
    rounds = [[restore(checkout, folder, *settings)[0] for checkout, settings in jobs.items()] for _ in range(4)][1:]
    theirs, ours = map(median, zip(*rounds, strict=True))
    print(f"A rerun on 2 GB: {ours:.1f} s against {theirs:.1f}, or {ours / theirs:.2f} (target: {MOST_TIME})")
    return ours <= MOST_TIME * theirs


def finished_archive(folder, files):
    """One file is really restored. The others are hard links to it and to its copy, with rows like its own."""
    scans, output = folder / "scans", folder / "out"
    scans.mkdir(parents=True)
    Image.fromarray(with_noise(photograph(32, 32), 15)).save(scans / "first.tif")
    restore(ROOT, folder)
    row = (table := pq.read_table(output / "results")).to_pylist()[0]
    for box in range(files // IN_A_FOLDER):
        names = [
            f"accession-{box // 100:04}/box-{box:05}/negative-{box:05}-{each:04}.tif" for each in range(IN_A_FOLDER)
        ]
        for root, suffix in ((scans, ""), (output / "images", ".png")):
            (root / names[0]).parent.mkdir(parents=True)
            first = shutil.copy(root / f"first.tif{suffix}", root / f"{names[0]}{suffix}")
            for name in islice(names, 1, None):
                os.link(first, f"{root}/{name}{suffix}")
        rows = [row | {"id": name, "image": {"bytes": None, "path": f"images/{name}.png"}} for name in names]
        pq.write_table(pa.Table.from_pylist(rows, table.schema), output / "results" / f"part-{box:05}.parquet")
    place = Location.parse(str(output), "output")
    archive = find_archive(list_input(Location.parse(str(scans), "input"), stamped=True))
    Stamps(place).replace(archive.scans, RowStore(place / "results", table.schema, "input_digest").peek())
    shutil.copy(scans / "first.tif", scans / "new.tif")


def first_run_bytes(folder):
    """The driver's peak by the time that Ray's workers have stored their first rows. Then the job is stopped."""
    command = [sys.executable, ROOT / "jobs" / "restore.py", "input=scans", "output=first", "engine=ray", "workers=1"]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not any((folder / "first" / "results").glob("part-*")):
        if process.poll() is not None:
            raise SystemExit(f"{command} ended with {process.returncode}")
        time.sleep(0.5)
    status = Path(f"/proc/{process.pid}/status").read_text()
    process.terminate(), process.wait()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def driver_memory(files, folder):
    peaks, met = {"a first run": [], "a rerun with one new file": []}, []
    for count in (files // 5, files):
        # In another process, since a child's peak starts from its parent's size.
        maker = f"from benchmarks.nightly import *; finished_archive(Path({str(folder / str(count))!r}), {count})"
        subprocess.run([sys.executable, "-c", maker], cwd=ROOT, check=True)
        seconds, peak = restore(ROOT, folder / str(count), "recheck=false", "engine=inline")
        counts = json.loads((folder / str(count) / "out" / "summary.json").read_text())["counts"]
        assert (counts["ok"], counts["skipped"]) == (count + 2, count + 1)
        print(f"The rerun on {count:,} files took {seconds:.0f} s.", flush=True)
        for found, own in zip(peaks.values(), (first_run_bytes(folder / str(count)), peak), strict=True):
            found.append(own)
    for name, (few, many) in peaks.items():
        slope = (many - few) / (files - files // 5)
        met.append((expected := many + slope * (FILES - files)) <= MOST_BYTES)
        print(
            f"{name}: {few / 1e6:,.0f} and {many / 1e6:,.0f} MB. That is {slope:.0f} bytes a file, "
            f"and {expected / 1e9:.2f} GB for {FILES:,} (target: {MOST_BYTES / 1e9:.0f})"
        )
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--released", type=Path)
    parser.add_argument("--files", type=int)
    options, met = parser.parse_args(), []
    for measure, given in (
        (rerun_time, options.released and options.released.resolve()),
        (driver_memory, options.files),
    ):
        if given:
            with tempfile.TemporaryDirectory() as folder:
                met.append(measure(given, Path(folder)))
    sys.exit(0 if met and all(met) else "A target is missed, or none was chosen.")


if __name__ == "__main__":
    main()
