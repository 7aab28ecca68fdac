"""Ray Data and Ray Train, run from an actor instead of the driver.

Both block their caller, and wait for ever on workers that a shrunken cluster cannot place. Ending this actor ends all
that it started, so the driver stays free to store results, to answer signals, and to start over with another plan.
"""

import importlib
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from pipeline.errors import Refused, Stopped
from pipeline.runtime.cluster.events import POLL_SECONDS, on_this_node

_STACK_FRAMES = re.compile(
    r'^Traceback \(most recent call last\):\n|^  File ".*\n(?:    .*\n)*|\x1b\[[\d;]*m', re.MULTILINE
)
_idle: dict[str, list[Any]] = defaultdict(list)
"""The idle supervisors for each connection to Ray. They are reused, since their imports take seconds."""


class _Supervisor:
    def __init__(self) -> None:
        importlib.import_module("ray.data")
        self._values: Iterator[Any] = iter(())

    def begin(self, produce: Callable[[], Iterator[Any]]) -> None:
        self._values = produce()

    def next(self) -> list[Any]:
        """The next value as a list of one, or an empty list when there are no more."""
        with own_errors():
            for value in self._values:
                return [value]
        return []


def prepare_supervisor() -> list[Any]:
    """Start a supervisor before it is needed, unless one is idle. Returns the list of idle ones."""
    context = ray.get_runtime_context()
    idle = _idle[context.get_node_id() + context.get_job_id()]
    if not idle:
        idle.append(ray.remote(num_cpus=0, scheduling_strategy=on_this_node())(_Supervisor).remote())
    return idle


def supervised(produce: Callable[[], Iterator[Any]], tick: Callable[[], None]) -> Generator[Any, None, None]:
    """What the generator `produce` yields there. While it is awaited, `tick` is called several times a second."""
    idle = prepare_supervisor()
    supervisor = idle.pop()
    try:
        with own_errors():
            begun, coming = supervisor.begin.remote(produce), supervisor.next.remote()
            while True:
                tick()
                if ray.wait([coming], timeout=POLL_SECONDS)[0]:
                    _, values = ray.get([begun, coming])
                    if not values:
                        break
                    coming = supervisor.next.remote()
                    yield values[0]
    except BaseException:
        ray.kill(supervisor)
        raise
    idle.append(supervisor)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = getattr(error, "cause", None) or getattr(error, "controller_failure", None) or error.__cause__


def whole_message(error: BaseException) -> str:
    """An error's type and every line of its text, without the stack frames that Ray writes into that text.

    CUDA, NCCL and Ray itself give the cause of a fault after the first line.
    """
    while inner := getattr(error, "cause", None) or getattr(error, "controller_failure", None):
        error = inner
    text = _STACK_FRAMES.sub("", str(error)).strip()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def own_error(error: BaseException) -> BaseException | None:
    """The `Refused`, `Stopped` or `OSError` inside Ray's wrapping, if there is one."""
    ours = (each for each in _chain(error) if isinstance(each, Refused | Stopped | OSError))
    return next((each for each in ours if not isinstance(each, RayError)), None)


@contextmanager
def own_errors() -> Iterator[None]:
    """Raise a worker's own error as itself, and a lost process as `Stopped`."""
    try:
        yield
    except Exception as error:
        if own := own_error(error):
            raise own from None
        *_, last = _chain(error)
        if isinstance(last, RayError) and not isinstance(last, RayTaskError):
            lost = "Ray lost a process or a node. Run the job again to go on."
            raise Stopped(f"{lost} Ray says:\n{whole_message(last)}") from error
        raise
