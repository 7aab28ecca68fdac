"""MLflow runs. Everything goes through a client and a run id, since MLflow's active run belongs to one thread."""

import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from pipeline.errors import Refused, Stopped
from pipeline.runtime.console import without_credentials, without_secrets
from pipeline.runtime.tracking.database import default_tracking_uri, local_database
from pipeline.runtime.tracking.source import source_commit
from pipeline.settings import flatten
from pipeline.version import __version__

EXPERIMENT = "scorepipe"
MAX_PARAM_CHARACTERS = 6000
MlflowFault = MlflowException


@contextmanager
def artifact_faults() -> Iterator[None]:
    """Each kind of artifact store has errors of its own."""
    try:
        yield
    except (MlflowException, Refused):
        raise
    except Exception as error:
        raise MlflowException(f"{type(error).__name__}: {error}") from error


class Tracking:
    """The MLflow at MLFLOW_TRACKING_URI, else SQLite under SCOREPIPE_HOME. Nothing is made before `client` is used."""

    def __init__(self) -> None:
        self.uri = os.environ.get("MLFLOW_TRACKING_URI") or default_tracking_uri()
        self.registry_uri = os.environ.get("MLFLOW_REGISTRY_URI") or self.uri
        self._client: MlflowClient | None = None
        self._database = local_database(self.uri, "MLFLOW_TRACKING_URI")
        self._registry_database = local_database(self.registry_uri, "MLFLOW_REGISTRY_URI")

    def __str__(self) -> str:
        apart = self.registry_uri != self.uri
        return without_secrets(self.uri) + (f" (registry: {without_secrets(self.registry_uri)})" if apart else "")

    @property
    def has_no_runs(self) -> bool:
        """Whether runs are kept in a database that does not exist yet."""
        return self._database is not None and not self._database.exists()

    @property
    def has_no_models(self) -> bool:
        return self._registry_database is not None and not self._registry_database.exists()

    @property
    def client(self) -> MlflowClient:
        if self._client is None:
            self._client = MlflowClient(self.uri, self.registry_uri)
        return self._client

    @contextmanager
    def reaching(self) -> Iterator[MlflowClient]:
        """MLflow's faults as one message."""
        try:
            yield self.client
        except (MlflowException, SQLAlchemyError) as error:
            cause = str(error)
            for uri in (self.uri, self.registry_uri):
                cause = cause.replace(uri, without_secrets(uri))
            cause = " ".join(without_credentials(cause).split())
            # MLflow's own errors repeat the URI, with any password in it, so they stay out of tracebacks.
            raise Stopped(f"MLflow at {self} failed: {cause:.500}. Run the job again once it answers.") from None

    def check(self, local_too: bool = False) -> None:
        """Find out before the work, not after it, whether a server answers, or also whether a database opens."""
        if self._database is None or (local_too and not self.has_no_runs):
            with self.reaching() as client:
                client.get_experiment_by_name(os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT)
        if self.registry_uri.startswith(("databricks-uc", "uc:")):
            raise Refused(
                "MLFLOW_REGISTRY_URI names Unity Catalog, whose registry cannot be searched as training needs. "
                "Register in another MLflow, and copy the version there with MLflow's own tools."
            )
        if self._registry_database is None and self.registry_uri != self.uri:
            with self.reaching() as client:
                client.search_registered_models(max_results=1)

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        if self.client.get_experiment_by_name(name) is None:
            # Two first jobs may race to create it. The loser finds it below.
            with suppress(MlflowException):
                self.client.create_experiment(name, self._database and (self._database.parent / "artifacts").as_uri())
        experiment = self.client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self.client.create_experiment(name)

    @contextmanager
    def run(self, job: str, name: str, run_id: str | None = None) -> Iterator["Run"]:
        """A new run, or the one with this id if this MLflow still has it."""
        with self.reaching() as client:
            info = None
            with may_be_missing():
                info = client.get_run(run_id).info if run_id else None
            if info and info.lifecycle_stage == "active":
                client.update_run(info.run_id, "RUNNING")
            else:
                tags = {"scorepipe.job": job, "scorepipe.version": __version__}
                tags |= {"mlflow.source.git.commit": commit} if (commit := source_commit()) else {}
                info = client.create_run(self._experiment(), tags=tags, run_name=name).info
            try:
                yield Run(client, info.run_id, info.artifact_uri)
            except BaseException as error:
                with suppress(MlflowException):
                    client.set_terminated(info.run_id, "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
                raise
            client.set_terminated(info.run_id)


@contextmanager
def may_be_missing() -> Iterator[None]:
    """Pass over MLflow's answer that something does not exist, and over nothing else."""
    try:
        yield
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise


class Point(NamedTuple):
    step: int
    metrics: Mapping[str, float]
    time: float


class Run:
    def __init__(self, client: MlflowClient, run_id: str, artifact_uri: str) -> None:
        self.client, self.id, self.artifact_uri = client, run_id, artifact_uri

    def log_params(self, values: Mapping[str, Any]) -> None:
        """MLflow's params cannot change, so a resumed run records a changed one as the tag `latest.KEY`."""
        logged = self.client.get_run(self.id).data.params
        texts = {key: each if isinstance(each, str) else json.dumps(each) for key, each in flatten(values).items()}
        texts = {key: text[:MAX_PARAM_CHARACTERS] for key, text in texts.items()}
        self.client.log_batch(self.id, params=[Param(key, text) for key, text in texts.items() if key not in logged])
        for key, text in texts.items():
            if logged.get(key, text) != text:
                self.client.set_tag(self.id, f"latest.{key}", text)

    def log_metrics(self, points: Sequence[Point]) -> None:
        metrics = [
            Metric(key, value, int(at * 1000), step) for step, values, at in points for key, value in values.items()
        ]
        if metrics:
            self.client.log_batch(self.id, metrics=metrics)

    def log_results(self, metrics: Mapping[str, float], files: Mapping[str, bytes]) -> None:
        self.log_metrics([Point(0, metrics, time.time())])
        self.log_files(files)

    def last_step(self, metric: str) -> int:
        return max((point.step for point in self.client.get_metric_history(self.id, metric)), default=0)

    def log_files(self, files: Mapping[str, bytes], folder: str | None = None) -> None:
        with tempfile.TemporaryDirectory() as scratch, artifact_faults():
            for name, content in files.items():
                Path(scratch, name).write_bytes(content)
                self.client.log_artifact(self.id, str(Path(scratch, name)), folder)

    def files(self, folder: str) -> set[str]:
        with artifact_faults():
            return {Path(each.path).name for each in self.client.list_artifacts(self.id, folder)}
