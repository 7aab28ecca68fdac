"""Ray Data datasets made from our own readers."""

import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext, Dataset, Datasource, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata

from pipeline.errors import Stopped
from pipeline.runtime.cluster.events import EventQueue
from pipeline.runtime.cluster.ray_compat import FrugalExecution
from pipeline.runtime.cluster.resources import READER_CPUS, Plan
from pipeline.runtime.cluster.supervisor import own_error, supervised, whole_message

MAX_READER_DEATHS = 3


class _Readers(Datasource):
    def __init__(self, readers: Sequence[Callable[[], Iterable[pa.Table]]]) -> None:
        super().__init__()
        self._readers = readers

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(reader, unknown) for reader in self._readers]


def stream(readers: Sequence[Callable[[], Iterable[pa.Table]]], concurrency: int) -> Dataset:
    """A lazy dataset with one task for each reader. Each concurrent task costs a process, and its imports."""
    dataset = ray.data.read_datasource(
        _Readers(readers),
        override_num_blocks=len(readers),
        num_cpus=READER_CPUS,
        compute=TaskPoolStrategy(size=concurrency),
    )
    context: DataContext = dataset.context
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    # Otherwise a worker's error arrives as "UDF failed to process a data block", and nothing more.
    context.raise_original_map_exception = True
    # One slow row, or a wait for a busy cluster, is no fault.
    context.execution_no_progress_timeout_s = -1
    context.custom_execution_callback_classes = [FrugalExecution]
    return dataset


class Pool(NamedTuple):
    plan: Plan
    make: "ray.ObjectRef[Callable[[], Callable[[Any], Any]]]"
    """A factory, called once per actor. The callable that it returns processes each value."""


def _pack(value: object) -> pa.Table:
    """One Python value as a block. These only travel between the processes of one job, and are never stored."""
    return pa.table({"value": pa.array([pickle.dumps(value)], pa.large_binary())})


def _packed(reader: Callable[[], Iterable[object]], number: int, events: EventQueue) -> Iterator[pa.Table]:
    # Ray Data runs a dead reader again, without limit.
    with events.attempt(f"reader {number}") as deaths:
        if deaths >= MAX_READER_DEATHS:
            raise Stopped(f"Reading one part of the input ended its process {deaths} times. It may need more memory.")
        yield from map(_pack, reader())


class _Actor:
    def __init__(self, pool: Pool) -> None:
        self._fault: BaseException | None = None
        try:
            self._work = ray.get(pool.make)()
        except Exception as error:
            # Raised from here, it would reach the driver as a dead actor, without its type.
            self._fault = own_error(error) or Stopped(f"A worker cannot start. {whole_message(error)}")

    def __call__(self, block: pa.Table) -> pa.Table:
        if self._fault:
            raise self._fault
        return _pack(self._work(pickle.loads(block["value"][0].as_buffer())))


def _produce(
    readers: Sequence[Callable[[], Iterable[object]]], concurrency: int, events: EventQueue, pool: Pool | None
) -> Iterator[bytes]:
    dataset = stream([partial(_packed, reader, number, events) for number, reader in enumerate(readers)], concurrency)
    # Ray Data would merge blocks up to this size, and a small input would then reach one worker only.
    dataset.context.target_max_block_size = 1
    if pool:
        plan = pool.plan
        # Otherwise the first actor to start takes all of a small input. An autoscaler may never bring the last one.
        dataset.context.wait_for_min_actors_s = -1 if plan.autoscale else 10**6
        dataset = dataset.map_batches(
            _Actor,
            fn_constructor_kwargs={"pool": pool},
            # Each row is a whole batch of ours. With GPUs, Ray Data insists on a number.
            batch_size=1,
            batch_format="pyarrow",
            compute=ActorPoolStrategy(
                size=plan.workers,
                max_tasks_in_flight_per_actor=plan.batches_at_once + 1,
                max_concurrent_calls_per_actor=plan.batches_at_once,
                enable_true_multi_threading=plan.batches_at_once > 1,
            ),
            num_cpus=plan.cpus,
            num_gpus=int(plan.gpu),
        )
    for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from block["value"].to_pylist()


def stream_values(
    readers: Sequence[Callable[[], Iterable[object]]],
    concurrency: int,
    events: EventQueue,
    pool: Pool | None = None,
    tick: Callable[[], None] = lambda: None,
) -> Generator[Any, None, None]:
    """What the readers yield, or what the pool makes of it, in any order. Each value is a task of its own."""
    with closing(supervised(partial(_produce, readers, concurrency, events, pool), tick)) as values:
        yield from map(pickle.loads, values)
