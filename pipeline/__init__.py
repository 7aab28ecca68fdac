"""Score-based diffusion at scale. The jobs are imported on first use, so the core needs neither Ray nor MLflow."""

import importlib
from typing import TYPE_CHECKING, Any

from pipeline.errors import BadRow, Refused, Stopped
from pipeline.version import __version__

if TYPE_CHECKING:
    from pipeline.loading import load_prior
    from pipeline.reconstruction import reconstruct
    from pipeline.workflows.compare import CompareConfig, compare
    from pipeline.workflows.degrade import DegradeConfig, degrade
    from pipeline.workflows.demo import DemoConfig, demo
    from pipeline.workflows.doctor import DoctorConfig, doctor
    from pipeline.workflows.evaluate import EvaluateConfig, evaluate
    from pipeline.workflows.export import ExportConfig, export
    from pipeline.workflows.promote import PromoteConfig, promote
    from pipeline.workflows.restore import RestoreConfig, restore
    from pipeline.workflows.retrain import RetrainConfig, retrain
    from pipeline.workflows.sample import SampleConfig, sample
    from pipeline.workflows.train import TrainConfig, train
    from pipeline.workflows.verify import VerifyConfig, verify

__all__ = [
    "BadRow",
    "CompareConfig",
    "DegradeConfig",
    "DemoConfig",
    "DoctorConfig",
    "EvaluateConfig",
    "ExportConfig",
    "PromoteConfig",
    "Refused",
    "RestoreConfig",
    "RetrainConfig",
    "SampleConfig",
    "Stopped",
    "TrainConfig",
    "VerifyConfig",
    "__version__",
    "compare",
    "degrade",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "load_prior",
    "promote",
    "reconstruct",
    "restore",
    "retrain",
    "sample",
    "train",
    "verify",
]

_NOT_JOBS = {"load_prior": "loading", "reconstruct": "reconstruction"}


def __dir__() -> list[str]:
    return list(__all__)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _NOT_JOBS.get(name, f"workflows.{name.removesuffix('Config').lower()}")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
