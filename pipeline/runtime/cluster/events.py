"""A queue of events from the workers to the driver, which alone talks to the terminal and to MLflow."""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.runtime.console import log

POLL_SECONDS = 0.3


def on_this_node() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


class _Notice(NamedTuple):
    text: str


class _State:
    def __init__(self) -> None:
        self._events: list[bytes] = []
        self._open: dict[str, list[str]] = defaultdict(list)
        self._halted = False

    def put(self, event: bytes) -> None:
        self._events.append(event)

    def drain(self) -> list[bytes]:
        events, self._events = self._events, []
        return events

    def begin(self, key: str, node: str) -> list[str]:
        self._open[key].append(node)
        return self._open[key][:-1]

    def end(self, key: str) -> None:
        """Deaths are remembered: a later row of the same batch may bring this one round again."""
        self._open[key].pop()
        if not self._open[key]:
            del self._open[key]

    def halted(self, now: bool) -> bool:
        self._halted |= now
        return self._halted


class EventQueue:
    """A handle that can be sent to workers. The queue lives on the driver's node, and as long as its handles."""

    def __init__(self) -> None:
        self._state = ray.remote(num_cpus=0, scheduling_strategy=on_this_node())(_State).remote()
        self._said: set[_Notice] = set()

    def put(self, event: object, wait: bool = False) -> None:
        """Send an event to the driver. With `wait`, it arrives even if this process ends next."""
        # As bytes, so that the queue need not import the event's module, and torch with it.
        sent = self._state.put.remote(pickle.dumps(event))
        if wait:
            ray.get(sent)

    def notify(self, text: str) -> None:
        """Have the driver tell the user this, once, however many workers say it."""
        self.put(_Notice(text), wait=True)

    def drain(self) -> list[Any]:
        """The events since the last call. Notices are printed instead."""
        events = [pickle.loads(event) for event in ray.get(self._state.drain.remote())]
        for event in events:
            if isinstance(event, _Notice) and event not in self._said:
                self._said.add(event)
                log(event.text)
        return [event for event in events if not isinstance(event, _Notice)]

    def halt(self) -> None:
        """Ask the workers to finish or save what they have begun, and to stop."""
        self._state.halted.remote(True)

    def halted(self) -> bool:
        return ray.get(self._state.halted.remote(False))

    @contextmanager
    def attempt(self, key: str) -> Iterator[int]:
        """Gives the number of workers that died inside an attempt with this key, other than with their whole node."""
        died_on = ray.get(self._state.begin.remote(key, ray.get_runtime_context().get_node_id()))
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]} if died_on else set()
        try:
            yield sum(node in alive for node in died_on)
        finally:
            self._state.end.remote(key)
