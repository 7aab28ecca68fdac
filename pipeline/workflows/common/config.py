"""The keys that all jobs have, and the set-up with which each job begins."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from pipeline.data.storage.listing import list_input
from pipeline.data.storage.location import Location
from pipeline.runtime.cluster.resources import Device, Engine, Plan, Precision, plan_resources
from pipeline.runtime.console import count, log, quiet, without_secrets
from pipeline.runtime.plugins import import_plugins
from pipeline.runtime.signals import terminable
from pipeline.settings import Settings

if TYPE_CHECKING:
    from pipeline.runtime.cluster.connect import Cluster

PathOrUri = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
]
"""A path or a URI."""

MODEL = (
    "builtin:photo, models:/name@alias, models:/name/3, runs:/RUN/step-N, hf://owner/repo, a folder, or ADM weights."
)
IMAGES = "Images: a folder of pictures, .npy or DICOM, Parquet, WebDataset tars, or a pattern such as data/train-*."
_INPUT_KEYS = ("input", "training", "holdout", "validation", "masks", "mask", "kernel", "overrides", "calibration")
SHOWN_FAILURES = 5
ROWS_FAILED = 3


def as_fraction(value: Any) -> Any:
    """`5%` as 0.05, and anything else as it is."""
    return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else value


def _without_secrets(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_without_secrets, value))
    return without_secrets(value) if isinstance(value, str) else value


class Config(Settings):
    verbose: bool = Field(False, description="Show Ray's and MLflow's own messages, and tracebacks.")

    def recorded(self) -> Self:
        """As it goes into logs, reports and MLflow: without the credentials that a URI may hold."""
        return self.model_copy(update={key: _without_secrets(value) for key, value in self})

    def describe_plan(self) -> str:
        return "this process alone"

    def inputs(self) -> dict[str, str]:
        """The places that must exist before the job starts, by their keys."""
        return {key: value for key, value in self if key in _INPUT_KEYS and isinstance(value, str)}

    def check_inputs(self) -> None:
        """For a dry run, which may be made on a machine that cannot reach the job's object store."""
        for key, text in self.inputs().items():
            try:
                if not (place := Location.parse(text, key)).exists():
                    list_input(place, key=key)
            except OSError as error:
                log(f"Whether {key} exists is not known, since its storage did not answer: {error}")


class RayConfig(Config):
    seed: int = Field(0, ge=0, lt=2**63, description="All randomness follows from this.")
    workers: PositiveInt | Literal["auto"] = Field(
        "auto", description="Worker processes. They share the cores between them, and take one GPU each."
    )
    device: Device = Field("auto", description="auto uses the cluster's GPUs if it has any.")
    precision: Precision = Field(
        "auto", description="Of the network. auto is the quickest on the hardware, and fp32 for scores."
    )
    autoscale: bool = Field(
        False, description="Ask for `workers` on `device` and wait for them, though their nodes are not up yet."
    )
    worker_cores: PositiveInt = Field(4, description="With autoscale, the cores that each worker needs on its node.")
    plugins: tuple[str, ...] = Field((), description="Modules to import on every worker, such as your own operators.")
    max_failed_rows: Annotated[int, Field(ge=0)] | Annotated[float, Field(ge=0, le=1)] = Field(
        0, description="How many rows or files may fail before the exit code is 3: a count, or a fraction such as 0.01."
    )

    @field_validator("max_failed_rows", mode="before")
    @classmethod
    def _percent(cls, value: Any) -> Any:
        return as_fraction(value)

    @model_validator(mode="after")
    def _autoscale_knows_what_to_ask_for(self) -> Self:
        if self.autoscale and "auto" in (self.workers, self.device):
            raise ValueError("autoscale is true, which needs a number of workers, and device=cpu or device=cuda")
        return self

    def chosen_engine(self) -> Engine:
        return "ray"

    def plan(self, cluster: "Cluster", most: int = 2**20) -> Plan:
        if self.autoscale:
            return Plan(
                min(int(self.workers), most), self.worker_cores, self.device == "cuda", self.precision, autoscale=True
            )
        return plan_resources(cluster.nodes, self.workers, self.device, self.precision, most)

    def describe_plan(self) -> str:
        with started(self) as cluster:
            cpus, gpus = sum(node.cpus for node in cluster.nodes), sum(node.gpus for node in cluster.nodes)
            nodes = count(len(cluster.nodes), "node")
            return f"{self.plan(cluster)}, of {count(cpus, 'CPU')} and {count(gpus, 'GPU')} on {nodes}"

    def tolerates(self, failed: int, rows: int) -> bool:
        limit = self.max_failed_rows
        return failed <= (limit if isinstance(limit, int) else limit * rows)


class BatchConfig(RayConfig):
    """The keys of the jobs that work row by row."""

    engine: Engine = Field(
        "auto",
        description="ray, or inline for this process alone. auto works inline unless there is a cluster or a GPU, "
        "and moves to Ray if the work turns out to be long.",
    )

    @model_validator(mode="after")
    def _inline_is_one_worker(self) -> Self:
        if self.engine == "inline" and (self.autoscale or self.workers not in ("auto", 1)):
            raise ValueError("engine is inline, which is one worker in this process. Leave out workers and autoscale")
        return self

    def chosen_engine(self) -> Engine:
        """`engine`, with auto as ray where other keys call for it. A plugin does, since it may end its process."""
        asks_for_ray = self.autoscale or self.workers not in ("auto", 1) or bool(self.plugins)
        return "ray" if self.engine == "auto" and asks_for_ray else self.engine

    def plan(self, cluster: "Cluster", most: int = 2**20) -> Plan:
        return super().plan(cluster, 1 if self.engine == "inline" else most)


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What a job made. Its text is the last few lines on the terminal."""

    failed: int = 0
    failures: tuple[tuple[str, str], ...] = ()
    """The id and the cause of the first failed rows or files."""
    too_many_failed: bool = False
    """Whether more failed than `max_failed_rows`."""

    @property
    def exit_code(self) -> int:
        """The code that the command exits with."""
        return ROWS_FAILED if self.too_many_failed else 0

    @abstractmethod
    def _lines(self) -> list[str]: ...

    def __str__(self) -> str:
        lines = self._lines()
        if self.failed:
            over = ", which is more than max_failed_rows allows" if self.too_many_failed else ""
            lines.append(f"{count(self.failed, 'row')} failed{over}:")
            shown = self.failures[:SHOWN_FAILURES]
            lines += [
                f"  {cause}" if f'id "{name}"' in cause else f"  {name}: {cause.removeprefix(f'{name}: ')}"
                for name, cause in shown
            ]
            lines += [f"  and {self.failed - len(shown):,} more"] if self.failed > len(shown) else []
        return "\n".join(lines)


@contextmanager
def started(config: RayConfig) -> Iterator["Cluster"]:
    """What every job that may use Ray runs within."""
    # Only now, so that `--help` does not wait for Ray's import.
    from pipeline.runtime.cluster.connect import connect

    with quiet(config.verbose), terminable():
        import_plugins(config.plugins)
        with connect(config.verbose, config.chosen_engine()) as cluster:
            yield cluster
