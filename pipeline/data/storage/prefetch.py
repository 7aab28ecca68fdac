"""Many requests to an object store at once. Each takes tens of milliseconds, however little it fetches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pipeline.data.storage.location import CONCURRENT_REQUESTS, Location

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetched(
    storage: Location, fetch: Callable[[Item], Result], items: Iterable[Item], most_ahead: int = 2 * CONCURRENT_REQUESTS
) -> Iterator[Result]:
    """Like `map`. On an object store, up to `most_ahead` calls run ahead in threads."""
    if not storage.scheme:
        yield from map(fetch, items)
        return
    threads, ahead = ThreadPoolExecutor(CONCURRENT_REQUESTS), deque[Future[Result]]()
    try:
        for item in items:
            ahead.append(threads.submit(fetch, item))
            if len(ahead) >= most_ahead:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
