"""How many workers run, and on what. A plan that Ray could never schedule is refused here, since it would hang."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from pipeline.errors import Refused
from pipeline.runtime.console import count

Device = Literal["auto", "cpu", "cuda"]
Engine = Literal["auto", "ray", "inline"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

WORKER_SHARE = 0.75
"""Of its cores, a worker reserves this much. The rest is for Ray Data's readers, which would otherwise never start."""
READER_CPUS = 0.25


class Node(NamedTuple):
    id: str
    address: str
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Plan:
    workers: int
    threads: int
    gpu: bool
    precision: Precision
    autoscale: bool = False
    """Whether nodes come when workers ask for them."""

    @property
    def cpus(self) -> float:
        """The CPUs that one worker reserves from Ray."""
        return self.threads * WORKER_SHARE

    @property
    def batches_at_once(self) -> int:
        """While a GPU computes one batch, others are loaded and stored. A CPU has no cores to spare for that."""
        return 3 if self.gpu else 1

    @property
    def cores(self) -> int:
        return self.workers * self.threads

    @property
    def size(self) -> tuple[int, int]:
        """To compare plans by. On GPUs the workers count first, and on CPUs the cores."""
        return (self.workers, self.cores) if self.gpu else (self.cores, self.workers)

    def exact(self) -> "Plan":
        """For results that rounding would spoil, or that are compared between machines: fp32, unless told otherwise."""
        return replace(self, precision="fp32") if self.precision == "auto" else self

    def fits(self, nodes: Sequence[Node]) -> bool:
        return self.autoscale or _room(nodes, self.threads, self.gpu) >= self.workers

    def within(self, nodes: Sequence[Node]) -> "Plan | None":
        """This plan if it fits, else as many of its workers as the nodes can hold, if any."""
        if self.fits(nodes):
            return self
        workers = min(self.workers, _room(nodes, 1, self.gpu))
        return (
            plan_resources(nodes, workers, "cuda" if self.gpu else "cpu", self.precision, workers) if workers else None
        )

    def __str__(self) -> str:
        each = f"{'one GPU and ' if self.gpu else ''}{count(self.threads, 'core')}"
        return f"{count(self.workers, 'worker')} with {each}{' each' if self.workers > 1 else ''}"


def _room(nodes: Sequence[Node], threads: int, gpu: bool) -> int:
    return sum(min(node.cpus // threads, node.gpus if gpu else node.cpus) for node in nodes)


def plan_resources(
    nodes: Sequence[Node], workers: int | Literal["auto"], device: Device, precision: Precision, most: int
) -> Plan:
    """`most` is how many workers there is work for, which bounds `workers` when that is auto."""
    gpu = device == "cuda" or (device == "auto" and any(node.gpus for node in nodes))
    usable = [node for node in nodes if node.cpus and (node.gpus or not gpu)]
    if not usable:
        remedy = "Use device=cpu, or a cluster with GPUs" if gpu else "Add a node with CPUs"
        raise Refused(
            f"device is {device}, but Ray has no {'GPU' if gpu else 'CPU'} to schedule work on. {remedy}. "
            "If an autoscaler would bring them, set autoscale=true."
        )
    if precision == "fp16" and not gpu:
        raise Refused("precision is fp16, which needs a GPU. On CPUs, use fp32 or bf16.")

    room = partial(_room, usable, gpu=gpu)
    if workers == "auto":
        # Processes use cores better than threads do, but each holds its own torch and weights.
        on_cpus = sum(min(node.cpus, max(8, node.cpus // 4)) for node in usable)
        workers = min(most, room(1) if gpu else on_cpus)
    if workers > room(1):
        has = count(room(1), "GPU" if gpu else "CPU")
        raise Refused(
            f"workers is {workers}, but Ray has {has}, so they could never all start. Use at most {room(1)}, "
            "or autoscale=true if an autoscaler would bring more."
        )
    # A worker on a GPU takes no more than that GPU's share of the cores.
    widest = max(max(1, node.cpus // node.gpus) if gpu else node.cpus for node in usable)
    return Plan(workers, max(threads for threads in range(1, widest + 1) if room(threads) >= workers), gpu, precision)
