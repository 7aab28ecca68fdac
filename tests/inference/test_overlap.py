"""A worker with several batches in hand, as on a GPU."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from pipeline.data.images.codec import decode_pages
from pipeline.inference.engine.batching import Draw
from pipeline.inference.engine.overlap import in_one_thread
from pipeline.inference.engine.worker import MOST_SHARED_PIXELS, OverlappingTask, Worker
from pipeline.runtime.cluster.resources import Plan
from tests.support import crop, png


def results_of(task, batches, deaths=lambda key: 0):
    link, compute = SimpleNamespace(notify=print, attempt=lambda key: nullcontext(deaths(key))), in_one_thread()
    plan = Plan(1, torch.get_num_threads(), False, "fp32")
    worker = compute(partial(Worker, "w", task, None, plan, link, compute))
    with ThreadPoolExecutor(len(batches)) as threads:
        finished = list(threads.map(worker, batches))
    assert worker.done == sum(map(len, batches))
    return [record for each in finished for record in each.results]


def test_one_batch_is_loaded_and_one_stored_while_a_third_is_computed_and_the_device_keeps_to_one_thread():
    meeting, first_is_computed = threading.Barrier(3, timeout=30), threading.Event()

    class Task(OverlappingTask):
        def __call__(self, rows, context):
            def compute():
                if rows[0].id == 1:
                    meeting.wait()
                return threading.get_ident()

            if rows[0].id:
                first_is_computed.wait(30)
            if rows[0].id == 2:
                meeting.wait()
            device_thread = context.compute(compute)
            if rows[0].id == 0:
                first_is_computed.set()
                meeting.wait()
            return [device_thread]

    assert len(set(results_of(Task(), [[Draw(index, 1)] for index in range(3)]))) == 1


@pytest.mark.parametrize("cause", ["size", "death"])
def test_a_large_row_and_one_that_was_in_hand_when_a_worker_died_run_alone(cause):
    running, seen = set(), []

    class Task(OverlappingTask):
        def __call__(self, rows, context):
            running.add(rows[0].id)
            for _ in range(2):
                seen.append(set(running))
                threading.Event().wait(0.02)
            running.remove(rows[0].id)
            return [rows[0].id]

    batches = [[Draw(index, MOST_SHARED_PIXELS + (cause == "size" and index == 3))] for index in range(6)]
    assert results_of(Task(), batches, lambda key: int(cause == "death" and key == "[3]")) == list(range(6))
    assert [each for each in seen if 3 in each] == [{3}, {3}]
    assert max(map(len, seen)) > 1


def test_threads_that_decode_at_once_leave_the_warning_filters_as_they_were():
    before, content = list(warnings.filters), png(crop(0, 100, 100))
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: next(decode_pages(content)), range(200)))
    assert warnings.filters == before
