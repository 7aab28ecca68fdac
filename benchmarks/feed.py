"""How fast one reader feeds training: from loose files on a slow object store, and from a very large dataset.

    SCOREPIPE_TEST_SERVERS=FOLDER python -m benchmarks.feed DATA

DATA holds cifar10/, and FOLDER holds SeaweedFS's `weed`. The exit code is 1 if a target is missed.
"""

import argparse
import os
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from pipeline.data.datasets.sources import Chunk, find_images, read_chunk
from pipeline.data.storage.location import Location
from pipeline.data.storage.prefetch import prefetched
from pipeline.training.dataset import TrainDataset
from pipeline.training.dataset_index import DatasetIndex, _scan
from tests.servers import free_port, servers
from tests.support import ROOT

LATENCY, IMAGES, SIDECARS, SERIAL, ROUNDS = 0.02, 4000, 1000, 100, 3
LEAST_IMAGES_A_SECOND, MOST_GROWTH = 1000, 1.5
SHAPE = (3, 32, 32)


def timed(work):
    began = time.perf_counter()
    result = work()
    return result, time.perf_counter() - began


def loose_files(count, root=None, chunks=None, checksums=None):
    """The index of so many image files."""
    zeros = np.zeros(count, np.int32)
    if chunks:
        table = pa.Table.from_pylist([chunk._asdict() for chunk in chunks])
    else:
        table = pa.table({"name": pa.array(np.arange(count)).cast(pa.string())})
    shapes, checksums = np.broadcast_to(SHAPE, (count, 3)), zeros if checksums is None else checksums
    return DatasetIndex(root, table, np.arange(count, dtype=np.int32), zeros, checksums, zeros, shapes, zeros, (), [])


def object_store(data):
    cells = [cell for file in sorted(data.glob("cifar10/train-*")) for cell in pq.read_table(file)["image"].to_pylist()]
    files = {f"{index}.png": cell["bytes"] for index, cell in enumerate(cells[:IMAGES])}
    files |= {f"{index}.txt": b"a caption" for index in range(SIDECARS)}
    with servers() as here:
        os.environ |= here.start_s3()
        near, port = Location.parse("s3://scorepipe/images", "input"), free_port()
        list(prefetched(near, lambda name: (near / name).write(files[name]), files))
        link = [
            sys.executable,
            "-m",
            "tests.slow_link",
            port,
            os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2],
            LATENCY,
        ]
        here.launch("link", list(map(str, link)), cwd=ROOT)
        here.until("link", lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"

        source, seconds = timed(lambda: find_images(Location.parse("s3://scorepipe/images", "input")))
        print(f"Listing {IMAGES:,} images, and telling {SIDECARS:,} other files from them: {seconds:.1f} s")
        _, seconds = timed(lambda: [list(read_chunk(source.root, Chunk(f"{each}.png"))) for each in range(SERIAL)])
        serial = SERIAL / seconds
        (scanned,), seconds = timed(lambda: list(_scan(source.root, source.chunks, 0, by_pixels=False)))
        print(f"One file after another: {serial:.0f} images a second\nThe first pass: {IMAGES / seconds:,.0f}")
        feed = TrainDataset(
            loose_files(IMAGES, source.root, source.chunks, scanned.images[:, 2]), SHAPE, patches=False, seed=0
        )
        began = time.process_time()
        speeds = [IMAGES / timed(lambda: feed.examples(np.arange(IMAGES)))[1] for _ in range(ROUNDS)]
        print(f"The reader's own CPU time: {1000 * (time.process_time() - began) / ROUNDS / IMAGES:.2f} ms an image")
    rounds = ", ".join(f"{each:,.0f}" for each in speeds)
    print(f"Training's blocks: {median(speeds):,.0f} (rounds: {rounds}), {median(speeds) / serial:.0f} times as many")
    return median(speeds) >= LEAST_IMAGES_A_SECOND


def block_seconds(dataset):
    """To take the dataset from Ray's object store, as a reader does, and find the images of a block."""
    starts = np.random.default_rng(0).integers(10 * len(dataset.index), size=40 if dataset.sectioned else 3)
    shared, block = dataset._shared(), np.arange(dataset.block_examples)
    return median(timed(lambda start=start: ray.get(shared).order.at(start + block))[1] for start in starts)


def growth():
    seconds = []
    ray.init(address="local", num_cpus=1, include_dashboard=False, logging_level="error")
    for count in (10**5, 10**6, 10**7):
        feed = TrainDataset(loose_files(count), SHAPE, patches=False, seed=0)
        seconds.append(block_seconds(feed))
        whole = block_seconds(replace(feed, sectioned=False))
        print(
            f"{count:>10,} images: {1000 * seconds[-1]:.1f} ms a block, against {1000 * whole:,.0f} ms in one section"
        )
    return max(seconds) <= MOST_GROWTH * seconds[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    met = [object_store(parser.parse_args().data), growth()]
    sys.exit(0 if all(met) else "A target is missed.")


if __name__ == "__main__":
    main()
