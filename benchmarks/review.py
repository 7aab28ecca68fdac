"""How quick the review page is, and what its previews cost: python -m benchmarks.review [--files 200000]

Each time in the browser runs from the event to the next painted frame. Each is the median of five.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

from pipeline.data.images.page import Page
from pipeline.data.storage.location import Location
from pipeline.evaluation.review.previews import amount_changed, preview_paths, previews
from pipeline.evaluation.review.sheet import write_sheet
from tests.review_support import Reviewer, chromium, entry
from tests.support import photograph, with_noise

PAINTED = "await new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
SINCE_OPENING = f"async () => {{ {PAINTED}; return performance.now() }}"
CHOOSE = f"""async ([name, value]) => {{
    const field = document.querySelector(`[name=${{name}}]`), began = performance.now();
    field.value = value;
    field.dispatchEvent(new Event("input", {{bubbles: true}}));
    {PAINTED};
    return performance.now() - began;
}}"""
SCROLL = f"""async () => {{
    const grid = document.getElementById("grid"), began = performance.now();
    grid.scrollTop = grid.scrollHeight / 2;
    {PAINTED};
    return performance.now() - began;
}}"""
CHOICES = {
    "sort": ("sort", "least"),
    "filter by flag": ("flag", "poor_fit"),
    "filter by folder": ("folder", "1901/"),
    "filter by repair": ("repair", "mask"),
    "search": ("search", "scan_00012"),
}
REPEATS = 5


def milliseconds(work):
    times = []
    for _ in range(REPEATS):
        began = time.process_time()
        work()
        times.append(1000 * (time.process_time() - began))
    return median(times)


def time_previews():
    clean = np.asarray(Image.fromarray(photograph(320, 480)).resize((3000, 2000)))
    before, after = (Page(each.transpose(2, 0, 1)) for each in (with_noise(clean, 8), clean))
    print(f"amount changed, 6 megapixels: {milliseconds(lambda: amount_changed(before.pixels, after.pixels)):.0f} ms")
    for sides in ((), ("before", "after")):
        took = milliseconds(lambda sides=sides: previews("a", before, after, None, sides))
        size = sum(map(len, previews("a", before, after, None, sides)[0].values()))
        print(f"previews, with {len(sides)} at full size: {took:.0f} ms, {size / 1000:,.0f} kB")
    return previews("a", before, after, None, ())


def entries(count, description):
    draw = random.Random(0)
    for number in range(count):
        yield entry(
            f"{1900 + number // 20_000}/box_{number // 250:05}/scan_{number:07}.tif",
            changed=draw.lognormvariate(1, 1),
            noise=draw.lognormvariate(1, 1),
            flags=("poor_fit",) * (draw.random() < 0.02),
            repairs=("noise", "mask")[: draw.randint(1, 2)],
            size=(3000, 2000),
            sha256=draw.randbytes(32).hex(),
            previews=description,
        )


def browser_seconds():
    """Of the processor, over all of the browser's processes. Other work on the machine hardly changes this."""
    processes = psutil.Process().children(recursive=True)
    return sum(sum(each.cpu_times()[:2]) for each in processes if "chrom" in each.name())


def one_visit(reviewer, output, seen):
    """The milliseconds of each step, on the clock and of the processor. `seen` gathers the files that were in sight."""

    def timed(script, argument=None):
        began = browser_seconds()
        took = reviewer.page.evaluate(script, argument), 1000 * (browser_seconds() - began)
        seen.update(reviewer.shown())
        return took

    began = browser_seconds()
    reviewer.open(output)
    steps = {"load": (timed(SINCE_OPENING)[0], 1000 * (browser_seconds() - began))}
    for name, choice in CHOICES.items():
        steps[name] = timed(CHOOSE, choice)
        reviewer.press("x")
        timed(SINCE_OPENING)
    return steps | {"scroll to the middle": timed(SCROLL)}


def time_page(output, thumbnail):
    visits, seen = [], set()
    with chromium() as browser:
        for _ in range(1 + REPEATS):
            # The first visit only finds the files that come into sight, which alone need a thumbnail.
            for file in (output / preview_paths(each)[0] for each in seen):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(thumbnail)
            with browser.new_context(viewport={"width": 1920, "height": 1080}) as context:
                visits.append(one_visit(Reviewer(context), output, seen))
                memory = max(each.memory_info().rss for each in psutil.Process().children(recursive=True))
    for name in visits[0]:
        clock, processor = np.median([each[name] for each in visits[1:]], axis=0)
        print(f"{name}: {clock:,.0f} ms on the clock, {processor:,.0f} ms of the processor")
    print(f"memory of the browser's largest process: {memory / 1e6:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=200_000)
    count = parser.parse_args().files
    files, description = time_previews()
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        write_sheet(Location.parse(folder, "output"), entries(count, description), None, "")
        size = sum(each.stat().st_size for each in Path(folder).rglob("*.js"))
        print(f"making the index of {count:,} files: {time.process_time() - began:.1f} s, {size / 1e6:.0f} MB")
        time_page(Path(folder), files[preview_paths("a")[0]])


if __name__ == "__main__":
    main()
