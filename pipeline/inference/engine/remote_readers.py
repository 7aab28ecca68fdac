"""Running an input's reader as a Ray Data task. Nothing here imports torch, so that such tasks start sooner."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import ray

from pipeline.data.results.store import Stored
from pipeline.data.storage.compact import find_key
from pipeline.inference.engine.batching import Reader, ReaderContext, row_key
from pipeline.runtime.cluster.events import EventQueue


def read_remaining(
    reader: Reader, stored: "ray.ObjectRef[Stored | None]", done: "ray.ObjectRef[np.ndarray]", events: EventQueue
) -> Iterator[list[Any]]:
    """A reader's batches, less the rows whose sorted keys are `done`. They end early if the pool is halted."""
    if events.halted():
        return
    keys = ray.get(done)
    for rows in reader(ReaderContext(ray.get(stored), partial(events.put, wait=True))):
        if left := [row for row in rows if not len(keys) or find_key(keys, row_key(row)) is None]:
            yield left
            if events.halted():
                return
