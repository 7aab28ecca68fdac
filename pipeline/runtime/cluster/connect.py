"""Connecting to Ray, or starting a local one, and checking what its nodes can see."""

import logging
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import joblib
import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.data.storage.lease import Lease, leased
from pipeline.data.storage.location import Location
from pipeline.errors import Refused, Stopped
from pipeline.runtime.cluster.ray_compat import kill_local_ray_at_shutdown, node_warnings
from pipeline.runtime.cluster.requirements import NodeRequirements
from pipeline.runtime.cluster.resources import Engine, Node, Plan
from pipeline.runtime.cluster.supervisor import own_errors, prepare_supervisor
from pipeline.runtime.console import duration, log, native_messages_hidden
from pipeline.runtime.signals import sheltered_from_sigterm

LOOK_SECONDS = 1.0
WAIT_FOR_NODES_SECONDS = 600


class ClusterShrank(Exception):
    """The nodes that are left cannot hold the plan's workers."""


def _local_node() -> Node:
    # joblib's count honours a container's CPU quota, and the cores that taskset or Slurm allow.
    return Node("", "localhost", joblib.cpu_count(), torch.cuda.device_count())


def _check_address(address: str) -> None:
    """Refuse an address where no Ray answers, which Ray itself would try for minutes."""
    if "://" in address:
        raise Refused(
            f"RAY_ADDRESS is {address}, but a job must run inside its cluster. "
            "Use `ray job submit --working-dir . -- python jobs/JOB.py …`, or on a node, RAY_ADDRESS=HOST:6379."
        )
    if address == "auto":
        return
    try:
        parts = urlsplit("//" + address)
        socket.create_connection((parts.hostname, parts.port or 0), timeout=5).close()
    except (OSError, ValueError) as error:
        raise Refused(f"RAY_ADDRESS is {address}, where no Ray answers ({error}). Fix it, or unset it.") from error


class Cluster:
    """The Ray that this process is connected to, else the one at RAY_ADDRESS, else a local one, started when needed."""

    def __init__(self, verbose: bool, cleanup: ExitStack, engine: Engine = "ray") -> None:
        self._verbose, self._cleanup = verbose, cleanup
        address = os.environ.get("RAY_ADDRESS", "local") or "local"
        self.engine: Engine = "ray" if engine == "auto" and (ray.is_initialized() or address != "local") else engine
        """With auto, a pool begins in this process, and moves to Ray if its work turns out to be long."""
        if self.engine == "ray" and not ray.is_initialized() and address != "local":
            _check_address(address)
            try:
                self._init(address=address)
            except (ConnectionError, ray.exceptions.AuthenticationError) as error:
                raise Refused(f"RAY_ADDRESS is {address}, but Ray cannot be joined there: {error}") from error
        self.nodes = live_nodes() if self.engine == "ray" and ray.is_initialized() else [_local_node()]
        self.requirements = NodeRequirements()
        """Each worker checks these before it works, since its node may have joined after the job began."""
        self._looked = time.monotonic()

    def _init(self, **options: object) -> None:
        with native_messages_hidden(), sheltered_from_sigterm():
            ray.init(
                log_to_driver=self._verbose, logging_level=logging.INFO if self._verbose else logging.ERROR, **options
            )
        self._cleanup.callback(ray.shutdown)

    def start(self, inputs: Mapping[str, Location], outputs: Mapping[str, Location], plugins: Sequence[str]) -> None:
        """Make Ray ready for work. Paths, by their keys, and plugins must be there for every node."""
        if self.engine == "ray":
            self.start_ray()
        self.requirements = requirements = NodeRequirements(inputs, plugins=tuple(plugins))
        if len(self.nodes) > 1:
            with ExitStack() as cleanup:
                for key, folder in outputs.items():
                    requirements = requirements.with_output(key, folder, cleanup.enter_context(marker_near(folder)))
                _check_on_every_node(requirements)

    def start_ray(self) -> None:
        """From here on, all work goes to Ray."""
        self.engine = "ray"
        if not ray.is_initialized():
            (node,) = self.nodes
            self._init(address="local", num_cpus=node.cpus, num_gpus=node.gpus, include_dashboard=False)
            kill_local_ray_at_shutdown()
        prepare_supervisor()

    @contextmanager
    def leased(self, key: str, folder: Location, what: str) -> Iterator[Lease]:
        """Take the lease on the folder that `key` names. Meanwhile, each worker must see that lease before it works."""
        before = self.requirements
        with leased(folder, what, log) as lease:
            self.requirements = before.with_output(key, folder, lease.claim)
            try:
                yield lease
            except Refused:
                # A worker also misses the lease if another job has taken it over.
                lease.check()
                raise
            finally:
                self.requirements = before

    def check_inputs_again(self) -> None:
        """After a reader has missed a file: refuse the job if that is because its node does not see the input."""
        if (
            self.engine == "ray"
            and ray.is_initialized()
            and all(each.exists() for each in self.requirements.inputs.values())
        ):
            _check_on_every_node(NodeRequirements(self.requirements.inputs))

    def check_room(self, plan: Plan) -> None:
        """Raise `ClusterShrank` if the plan no longer fits. This may be called often."""
        if time.monotonic() - self._looked > LOOK_SECONDS:
            self._looked, self.nodes = time.monotonic(), live_nodes()
            if not plan.fits(self.nodes):
                raise ClusterShrank

    def has_grown(self, plan: Plan, wanted: Plan) -> bool:
        """Whether the nodes that `check_room` saw last hold more of the wanted plan, and no other job has taken it."""
        larger = wanted.within(self.nodes)
        if larger is None or larger.size <= plan.size:
            return False
        free = ray.available_resources()
        cpus, gpus = larger.workers * larger.cpus - plan.workers * plan.cpus, plan.gpu * (larger.workers - plan.workers)
        return free.get("CPU", 0) >= cpus and free.get("GPU", 0) >= gpus

    def replan(self, wanted: Plan, tick: Callable[[], None], current: Plan | None = None) -> Plan:
        """As much of the wanted plan as the nodes hold now. With no room for any worker, wait for a node."""
        began, said, current = time.monotonic(), False, current or wanted
        while time.monotonic() - began < WAIT_FOR_NODES_SECONDS:
            self.nodes = live_nodes()
            if plan := wanted.within(self.nodes):
                if plan != current:
                    log(f"A node is {'back' if plan.size > current.size else 'gone'}. Going on with {plan}.")
                return plan
            if not said:
                log(f"No node can hold a worker. Waiting up to {duration(WAIT_FOR_NODES_SECONDS)} for one.")
            said = True
            tick()
            time.sleep(LOOK_SECONDS)
        raise Stopped("No node can hold a worker. Add one, and run the job again to go on.")


@contextmanager
def connect(verbose: bool, engine: Engine = "ray") -> Iterator[Cluster]:
    with node_warnings(shown=verbose), ExitStack() as cleanup:
        cluster = Cluster(verbose, cleanup, engine)
        try:
            yield cluster
        except FileNotFoundError:
            cluster.check_inputs_again()
            raise


def live_nodes() -> list[Node]:
    alive = [(node["NodeID"], node["NodeManagerAddress"], node["Resources"]) for node in ray.nodes() if node["Alive"]]
    return [Node(id_, address, int(has.get("CPU", 0)), int(has.get("GPU", 0))) for id_, address, has in alive]


def on_node(node: Node) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node.id, soft=False)


def _check_on_every_node(requirements: NodeRequirements) -> None:
    check = ray.remote(num_cpus=0)(NodeRequirements.check)
    for answer in [check.options(scheduling_strategy=on_node(node)).remote(requirements) for node in live_nodes()]:
        # If the node is gone, the job goes on without it.
        with own_errors(), suppress(ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
            ray.get(answer)


@contextmanager
def marker_near(folder: Location) -> Iterator[Location]:
    """An empty file with a new name, in this folder or in the nearest one above it that exists."""
    while not (folder.scheme or folder.exists()):
        folder = folder.parent
    marker = folder / f".scorepipe-{uuid.uuid4().hex}"
    marker.write(b"")
    try:
        yield marker
    finally:
        marker.discard()
