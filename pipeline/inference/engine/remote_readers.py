"""A reader as a Ray Data task. These start sooner without torch, so nothing here imports it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import ray

from pipeline.data.results.store import Stored, find_key, id_key
from pipeline.inference.engine.batching import Reader, ReaderContext
from pipeline.runtime.cluster.events import EventQueue


def read_remaining(
    reader: Reader, stored: "ray.ObjectRef[Stored | None]", done: "ray.ObjectRef[np.ndarray]", events: EventQueue
) -> Iterator[list[Any]]:
    """A reader's batches, less the rows whose sorted id keys are `done`. They end early if the pool is halted."""
    if events.halted():
        return
    keys = ray.get(done)
    for rows in reader(ReaderContext(ray.get(stored), partial(events.put, wait=True))):
        if left := [row for row in rows if not len(keys) or find_key(keys, id_key(row.id)) is None]:
            yield left
            if events.halted():
                return
