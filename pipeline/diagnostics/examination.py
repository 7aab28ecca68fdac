"""The driver's side of `doctor`: it puts an examiner on each node and GPU, and gathers what they find."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import ray
import torch

from pipeline.data.storage.location import Location
from pipeline.diagnostics.checks import Check
from pipeline.diagnostics.examiner import Examiner, installed_versions
from pipeline.diagnostics.trial import restored_images, training_losses
from pipeline.runtime.cluster.connect import marker_near, on_node
from pipeline.runtime.cluster.requirements import SHARED_STORAGE
from pipeline.runtime.cluster.resources import Node
from pipeline.runtime.cluster.supervisor import whole_message

DRIVER = "driver"
_REMEDIES = {
    "Ray": "If other jobs hold its GPUs, try again when they end. Otherwise, install scorepipe's dependencies there.",
    "storage": "Give this node the store's address and credentials, in its environment.",
    "all-reduce": "Let the nodes reach each other on every port, and name their network interface in "
    "NCCL_SOCKET_IFNAME (for CPUs, GLOO_SOCKET_IFNAME). NCCL_DEBUG=INFO with verbose=true shows more.",
}
_OTHER_REMEDY = "Run this again with verbose=true, which shows the node's own messages."


@dataclass
class _Subject:
    """One GPU, or a node's CPUs."""

    where: str
    node: Node
    gpu: bool
    first_of_node: bool
    actor: Any
    usable: bool = True


class Examination:
    def __init__(self, nodes: Sequence[Node], gpus: bool, seconds: float, cleanup: ExitStack) -> None:
        """With `gpus`, each GPU is examined. A check that takes over `seconds` fails."""
        self.checks: list[Check] = []
        self._seconds, self._gpus, self._subjects = seconds, gpus, list[_Subject]()
        sharing = Counter(node.address for node in nodes)
        for node in nodes:
            name = node.address + (f" ({node.id[-6:]})" if sharing[node.address] > 1 else "")
            gpu = gpus and node.gpus > 0
            # On one machine without GPUs, two processes stand for the workers that training would have.
            for index in range(node.gpus if gpu else 1 + (len(nodes) == 1)):
                options = ray.remote(num_cpus=0, num_gpus=int(gpu), scheduling_strategy=on_node(node))
                actor, where = options(Examiner).remote(), f"{name} GPU {index + 1}" if gpu else name
                cleanup.callback(ray.kill, actor)
                self._subjects.append(_Subject(where, node, gpu, index == 0, actor))

    def run(self, storage: Sequence[Location], plugins: Sequence[str]) -> list[Check]:
        """Node by node, in the order of the checks."""
        cpu = torch.device("cpu")
        losses, images = training_losses(cpu, torch.float32), restored_images(cpu, torch.float32)
        self._ask("Ray", self._usable(), lambda each: each.actor.ready.remote(), vital=True, shown=False)
        if plugins:
            self._ask("plugins", self._usable(), lambda each: each.actor.plugins.remote(plugins))
        self._ask("versions", self._nodes(), lambda each: each.actor.versions.remote(installed_versions()))
        for place in storage:
            self._examine_storage(place)
        nodes, gpus = self._nodes(), [each for each in self._usable() if each.gpu]
        self._ask("GPU", gpus, lambda each: each.actor.gpu.remote(), vital=True)
        self._ask("driver", [each for each in nodes if each.gpu], lambda each: each.actor.driver.remote())
        self._ask("compiler", self._nodes(), lambda each: each.actor.compiler.remote())
        workers = [each for each in self._usable() if (each.gpu if self._gpus else each.node.cpus)]
        distinct = [each for each in workers if each.gpu or each.first_of_node]
        self._ask("training", distinct, lambda each: each.actor.training.remote(losses))
        self._ask("restoration", distinct, lambda each: each.actor.restoration.remote(images))
        self._examine_all_reduce([each for each in workers if each.usable])
        places = [each.where for each in self._subjects]
        return sorted(
            dict.fromkeys(self.checks), key=lambda check: places.index(check.where) if check.where in places else -1
        )

    def _usable(self) -> list[_Subject]:
        return [each for each in self._subjects if each.usable]

    def _nodes(self) -> list[_Subject]:
        """One usable subject of each node."""
        return list({each.node.id: each for each in reversed(self._usable())}.values())[::-1]

    def _ask(
        self,
        name: str,
        subjects: Sequence[_Subject],
        question: Callable[[_Subject], ray.ObjectRef],
        vital: bool = False,
        shown: bool = True,
    ) -> list[Check]:
        """Ask all at once. One that hangs, dies or fails a `vital` check is asked nothing more."""
        deadline, found = time.monotonic() + self._seconds, []
        for subject, answer in [(each, question(each)) for each in subjects]:
            try:
                check = ray.get(answer, timeout=max(0.1, deadline - time.monotonic()))
            except ray.exceptions.RayError as error:
                late = isinstance(error, ray.exceptions.GetTimeoutError)
                cause = f"There was no answer in {self._seconds:g} s." if late else whole_message(error)
                check = Check(name, cause, _REMEDIES.get(name, _OTHER_REMEDY))
                subject.usable = isinstance(error, ray.exceptions.RayTaskError)
            subject.usable &= not (vital and check.failed)
            found.append(check._replace(where=subject.where))
        self.checks += [check for check in found if shown or check.failed]
        return found

    def _examine_storage(self, place: Location) -> None:
        try:
            with marker_near(place) as marker, ExitStack() as cleanup:
                nodes = self._nodes()
                answers = {each.where: marker.parent / f"{marker.name}-{each.node.id}" for each in nodes}
                for answer in answers.values():
                    cleanup.callback(answer.discard)
                found = self._ask(
                    "storage",
                    nodes,
                    lambda each: each.actor.storage.remote(place, marker, answers[each.where]),
                    shown=False,
                )
                for check in (check for check in found if not check.failed):
                    unseen = Check(
                        "storage", f"The job does not see what it wrote to {place}.", SHARED_STORAGE, check.where
                    )
                    self.checks.append(check if answers[check.where].exists() else unseen)
        except OSError as error:
            remedy = "Check its spelling, and the rights or credentials of the user that runs the job."
            self.checks.append(Check("storage", f"{place} cannot be written to: {error}", remedy, DRIVER))

    def _examine_all_reduce(self, workers: list[_Subject]) -> None:
        if workers:
            point, seconds = workers[0].actor.meeting_point.remote(), 0.8 * self._seconds
            self._ask(
                "all-reduce",
                workers,
                lambda each: each.actor.all_reduce.remote(point, workers.index(each), len(workers), seconds),
            )
