"""Ray Train's set-up of torch.distributed, preceded on GPUs by a check that each worker can use its own."""

from dataclasses import dataclass
from typing import Any

import ray.train.torch
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig

from pipeline.runtime.cluster.requirements import NodeRequirements
from pipeline.runtime.cluster.resources import Plan
from pipeline.runtime.devices import set_up_torch
from pipeline.runtime.plugins import import_plugins


def claim_device(plan: Plan, requirements: NodeRequirements) -> torch.device:
    """In a Ray Train worker: the device that Ray gave it. A node that cannot do the work refuses the job."""
    requirements.check()
    import_plugins(requirements.plugins)
    # Ray Train shows a worker the GPUs of all workers on its node, so that NCCL can copy between them directly.
    return set_up_torch(plan, ray.train.torch.get_device().index if plan.gpu else 0)


@dataclass
class CheckedGpuConfig(TorchConfig):
    """Left to itself, Ray Train starts NCCL first, whose error hides why CUDA does not work."""

    plan: Plan | None = None
    requirements: NodeRequirements | None = None

    @property
    def backend_cls(self) -> type:
        return _CheckedGpuBackend


class _CheckedGpuBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: CheckedGpuConfig) -> None:
        devices = worker_group.execute(claim_device, backend_config.plan, backend_config.requirements)
        super().on_start(worker_group, TorchConfig(backend=dist.get_default_backend_for_device(devices[0])))
