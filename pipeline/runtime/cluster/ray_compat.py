"""Every use of a private part of Ray. pyproject.toml allows only the minor versions that these were tested with."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import psutil
import ray

_SHORTEST_REST, _LONGEST_REST, _RESTED_FRACTION = 0.1, 0.5, 0.1


def _next_actor(pool: Any, last_given: dict[ray.ActorID, float], bundle: object = None, **_: object) -> object:
    """The actor with the fewest batches in flight, and among equals the one that has waited longest for a batch.

    Ray Data would prefer a busy actor on the reader's node, though a batch takes far longer to solve than to send.
    Among equals it takes the one that it used last, so quick batches would all go to one worker.
    Without a bundle, Ray Data only asks whether any actor has room.
    """
    actor = type(pool).select_actors(pool)
    if actor is not None and bundle is not None:
        in_flight = pool._alive_actors_to_in_flight_tasks_heap
        actor = min(in_flight, key=lambda each: (in_flight[each], last_given.get(each._actor_id, 0)))
        # By id, since an actor keeps its cores and its GPU for as long as a handle to it exists.
        last_given[actor._actor_id] = time.monotonic()
    return actor


class FrugalExecution:
    """Keeps Ray Data from asking for nodes that the plan does not use, leaving workers idle, and spinning a core.

    It has the methods of Ray Data's `ExecutionCallback`, which would cost every job a second to import.
    """

    _counts: object = None
    _ended = _changed = 0.0

    def before_execution_starts(self, executor: Any) -> None:
        """Ask the autoscaler for the tasks and actors that exist, and for no others, and let the actors take turns.

        Ray Data adds a spare copy of every busy actor to its request, even past `execution_options.resource_limits`.
        """
        autoscaler, operators = executor._cluster_autoscaler, list(executor._topology)
        send = autoscaler._send_resource_request
        autoscaler._send_resource_request = lambda _: send(
            [request for operator in operators for request in operator.get_resource_requests() if request]
        )
        for operator in operators:
            for pool in operator.get_autoscaling_actor_pools():
                pool.select_actors = partial(_next_actor, pool, {})

    def on_execution_step(self, executor: Any) -> None:
        """Ray Data's scheduler waits only for tasks that are at work, so it spins when it is ahead of training.

        While nothing changes, its steps come ever more slowly, since they take the workers' cores.
        """
        metrics = (operator.metrics for operator in executor._topology)
        counts = [(each.num_tasks_submitted, each.num_tasks_finished, each.num_outputs_taken) for each in metrics]
        if counts == self._counts:
            rest = min(_LONGEST_REST, max(_SHORTEST_REST, _RESTED_FRACTION * (self._ended - self._changed)))
            time.sleep(max(0, self._ended + rest - time.monotonic()))
        else:
            self._changed = time.monotonic()
        self._counts, self._ended = counts, time.monotonic()

    def after_execution_succeeds(self, executor: Any) -> None:
        pass

    def after_execution_fails(self, executor: Any, error: Exception) -> None:
        pass


@contextmanager
def node_warnings(shown: bool) -> Iterator[None]:
    """Show or hide the warnings of Ray's nodes, which it prints whatever `log_to_driver` says."""
    before, ray._private.worker._worker_logs_enabled = ray._private.worker._worker_logs_enabled, shown
    try:
        yield
    finally:
        ray._private.worker._worker_logs_enabled = before


def kill_local_ray_at_shutdown() -> None:
    """A local Ray's processes block SIGTERM. `ray.shutdown` would give each a second, and leave the raylet's agents."""
    local = ray._private.worker._global_node
    kill = local.kill_all_processes

    def kill_with_children(**options: Any) -> None:
        children = []
        for started in (each for group in local.all_processes.values() for each in group):
            with suppress(psutil.NoSuchProcess):
                children += psutil.Process(started.process.pid).children(recursive=True)
        kill(**options | {"allow_graceful": False})
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()

    local.kill_all_processes = kill_with_children
