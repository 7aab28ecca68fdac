"""Peak memory on a dataset of 4 GB, and on a tenth of it."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.memory import peak_bytes
from pipeline.data.images.codec import encode_png

SHARDS, ROWS, SIDE = 40, 520, 256
JOB = """
import sys, ray, pipeline
ray.init(address="local", object_store_memory=512 * 10**6, include_dashboard=False, log_to_driver=False)
pipeline.train(pipeline.TrainConfig(input=sys.argv[1], name="large", size=32, steps=330, network={"preset": "tiny"}))
"""


def measure(folder):
    """Noise does not compress. 330 steps are an epoch of the whole."""
    random = np.random.default_rng(0)
    pictures = [encode_png(random.random((3, SIDE, SIDE))) for _ in range(ROWS)]
    for shard in range(SHARDS):
        # Bytes past a PNG's end make each file another.
        table = pa.table({"image": [each + bytes([shard]) for each in pictures]})
        pq.write_table(table, folder / f"shard-{shard % 10}-{shard}.parquet", row_group_size=100, compression=None)
    peaks = []
    for pattern in ("shard-0-*", "shard-*"):
        size = sum(file.stat().st_size for file in folder.glob(pattern))
        peaks.append(peak_bytes([sys.executable, "-c", JOB, folder / pattern], stdout=subprocess.DEVNULL))
        print(f"{size / 1e9:.2f} GB of images: {peaks[-1] / 1e9:.2f} GB at the peak", flush=True)
    print(f"That is {peaks[1] / peaks[0]:.2f} times as much.")
