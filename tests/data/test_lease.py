import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.data.storage import lease as module
from pipeline.data.storage.lease import leased
from pipeline.data.storage.location import Location
from pipeline.errors import Refused, Stopped


@pytest.fixture
def take(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.02)
    return lambda log=print: leased(Location.parse(str(tmp_path), "output"), "output", log)


def test_a_living_holder_keeps_its_lease_long_past_the_expiry(take, monkeypatch, tmp_path):
    monkeypatch.setattr(module, "EXPIRY_SECONDS", 1.5)
    monkeypatch.setattr(module, "WAIT_SECONDS", 3)
    with take() as holder:
        with pytest.raises(Refused, match="in use by a running job on"), take():
            pass
        holder.confirm()
    assert not list(tmp_path.iterdir())


def test_a_silent_holder_is_taken_over_and_stops_when_it_wakes_up_even_after_the_other_has_gone(
    take, monkeypatch, tmp_path
):
    monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 1000)
    with take() as sleeper:
        (heartbeat,) = tmp_path.glob("*.pulse")
        os.utime(heartbeat, (time.time() - 21,) * 2)
        with take() as second:
            with pytest.raises(Stopped, match="no longer this job's"):
                sleeper.confirm()
            second.confirm()
        with pytest.raises(Stopped):
            sleeper.confirm()


def test_a_waiting_job_goes_on_when_the_holder_ends(take):
    waiting, order = threading.Event(), []

    def second():
        with take(lambda _: waiting.set()):
            order.append("second")

    with ThreadPoolExecutor() as threads:
        with take():
            future = threads.submit(second)
            assert waiting.wait(30)
            order.append("first")
        future.result()
    assert order == ["first", "second"]


def test_jobs_that_start_together_each_get_it_alone(take):
    start, inside, seen = threading.Barrier(4), [], []

    def job(_):
        start.wait()
        with take() as lease:
            inside.append(1)
            time.sleep(0.05)
            lease.confirm()
            seen.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(job, range(4)))
    assert seen == [1] * 4
