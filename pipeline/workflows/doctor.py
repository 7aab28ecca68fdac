"""Check a cluster, node by node, before a job depends on it."""

from contextlib import ExitStack
from dataclasses import dataclass

import ray
from pydantic import Field

from pipeline.data.storage.location import Location
from pipeline.diagnostics.checks import Check, table
from pipeline.diagnostics.examination import DRIVER, Examination
from pipeline.errors import Refused, Stopped
from pipeline.runtime.cluster.connect import connect, live_nodes
from pipeline.runtime.cluster.resources import Device
from pipeline.runtime.console import count, log, quiet, without_secrets
from pipeline.runtime.places import can_track, persistent_path
from pipeline.runtime.signals import terminable
from pipeline.runtime.tracking.runs import Tracking
from pipeline.workflows.common.config import Config, PathOrUri, Summary


class DoctorConfig(Config):
    storage: tuple[PathOrUri, ...] = Field((), description="Folders or URIs that every node must share and write to.")
    device: Device = Field("auto", description="auto checks the cluster's GPUs if it has any.")
    gpus: int = Field(
        0, ge=0, le=4096, description="First ask the cluster's autoscaler for so many, and wait for them."
    )
    plugins: tuple[str, ...] = Field((), description="Modules that every node must be able to import.")
    timeout: float = Field(300, gt=0, le=86_400, description="The seconds that one check, or that wait, may take.")

    def describe_plan(self) -> str:
        return "a process on each node, or on each of its GPUs"


@dataclass(frozen=True, kw_only=True)
class DoctorSummary(Summary):
    checks: tuple[Check, ...]
    """Each has `where`, `name`, `found`, and `remedy`, which is None unless it failed."""

    @property
    def exit_code(self) -> int:
        return Refused.exit_code if self.failed else 0

    def _lines(self) -> list[str]:
        total = count(len(self.checks), "check")
        return [
            *table(self.checks),
            "",
            f"{self.failed:,} of {total} failed." if self.failed else f"All {total} passed.",
        ]

    def __str__(self) -> str:
        return "\n".join(self._lines())


def doctor(config: DoctorConfig) -> DoctorSummary:
    """Check that each node of the Ray cluster can train and restore, and that the storage and MLflow can be used."""
    with quiet(config.verbose), terminable(), connect(config.verbose) as cluster, ExitStack() as cleanup:
        storage, checks = _places(config)
        checks.append(_check_mlflow())
        cluster.start({}, {}, ())
        if config.gpus:
            checks.append(_wait_for_gpus(config.gpus, config.timeout))
        nodes = live_nodes()
        has_gpus = any(node.gpus for node in nodes)
        if config.device == "cuda" and not has_gpus:
            remedy = "Start Ray on nodes with GPUs. If an autoscaler would bring them, set gpus=N."
            checks.append(Check("GPU", "Ray counts no GPU.", remedy, DRIVER))
        log(f"Checking {count(len(nodes), 'node')}.")
        examination = Examination(nodes, has_gpus and config.device != "cpu", config.timeout, cleanup)
        checks += examination.run(storage, config.plugins)
    failures = tuple((f"{check.where}: {check.name}", check.found) for check in checks if check.failed)
    return DoctorSummary(checks=tuple(checks), failed=len(failures), failures=failures)


def _places(config: DoctorConfig) -> tuple[list[Location], list[Check]]:
    """The storage to try on the nodes, and a failed check for each place that a job would refuse at once."""
    places, checks = [], []
    for text in config.storage:
        try:
            places.append(persistent_path(text, "storage"))
        except Refused as error:
            found = str(error).replace(text, without_secrets(text))
            checks.append(Check("storage", found, "Give a place that a job may keep its results in.", DRIVER))
    return places, checks


def _check_mlflow() -> Check:
    """Check MLflow from the driver, since no worker talks to it."""
    if not can_track():
        found = "MLFLOW_TRACKING_URI is not set, and a submitted job has no folder of its own for a database."
        return Check("MLflow", found, "Set it in the head's environment: train needs it.", DRIVER)
    try:
        tracking = Tracking()
        tracking.check(local_too=True)
    except (Refused, Stopped) as error:
        remedy = "Check MLFLOW_TRACKING_URI, MLFLOW_TRACKING_USERNAME and _PASSWORD, and the server's --allowed-hosts."
        return Check("MLflow", str(error), remedy, DRIVER)
    return Check(
        "MLflow", f"{tracking} {'will be made by the first job' if tracking.has_no_runs else 'answers'}.", None, DRIVER
    )


def _wait_for_gpus(gpus: int, seconds: float) -> Check:
    log(f"Waiting for {count(gpus, 'GPU')}.")
    group = ray.util.placement_group([{"GPU": 1}] * gpus)
    try:
        came = group.wait(seconds)
    finally:
        ray.util.remove_placement_group(group)
    remedy = "Raise timeout, or the autoscaler's limit. `ray status` shows what it is doing."
    found = f"{count(gpus, 'GPU')} {'could' if came else 'could not'} be had within {seconds:g} s."
    return Check("autoscaler", found, None if came else remedy, DRIVER)
