import os
import time
from contextlib import closing

import pytest
import ray
from ray.util import placement_group, remove_placement_group

from pipeline.errors import Stopped
from pipeline.runtime.cluster.datasets import Pool, stream_values
from pipeline.runtime.cluster.events import EventQueue
from pipeline.runtime.cluster.resources import Plan

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_reader_that_keeps_ending_its_process_stops_the_job():
    with pytest.raises(Stopped, match="ended its process 3 times"):
        list(stream_values([lambda: os._exit(1)], 1, EventQueue()))


def test_a_pool_that_is_left_early_gives_its_cores_back():
    pool = Pool(Plan(2, 1, False, "auto"), ray.put(lambda: time.sleep))
    with closing(stream_values([lambda: [0, 1000, 1000]], 1, EventQueue(), pool)) as values:
        next(values)
    assert ray.get(ray.remote(num_cpus=2)(lambda: "free").remote(), timeout=60) == "free"


def test_a_pool_that_has_finished_gives_its_cores_back():
    pool = Pool(Plan(2, 1, False, "auto"), ray.put(lambda: abs))
    assert sorted(stream_values([lambda: [-1, -2, -3]], 1, EventQueue(), pool)) == [1, 2, 3]
    # Training asks for its workers in this way.
    group = placement_group([{"CPU": 1}] * 2)
    try:
        assert group.wait(timeout_seconds=60)
    finally:
        remove_placement_group(group)


def test_workers_take_turns_though_each_is_done_before_the_next_batch_is_read():
    def slow_reader():
        for batch in range(2):
            yield batch
            time.sleep(1)

    pool = Pool(Plan(2, 1, False, "auto"), ray.put(lambda: lambda batch: (batch, os.getpid())))
    workers = dict(stream_values([slow_reader], 1, EventQueue(), pool))
    assert workers[0] != workers[1]


def test_a_worker_that_cannot_start_stops_the_job_with_its_whole_error():
    def start():
        raise RuntimeError("CUDA error: out of memory\nThe cause is on the second line.")

    with pytest.raises(Stopped, match=r"RuntimeError: CUDA error: out of memory\nThe cause is on the second line\."):
        list(stream_values([lambda: [0]], 1, EventQueue(), Pool(Plan(1, 1, False, "auto"), ray.put(start))))
