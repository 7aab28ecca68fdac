"""An output folder belongs to one job with one set of settings, so running a job again is safe."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from pipeline.data.results.manifest import MANIFEST, SUMMARY, first_difference, read_manifest, write_json
from pipeline.data.results.store import RowStore
from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.inference.engine.worker import PROCESS_ENDED
from pipeline.runtime.cluster.connect import Cluster
from pipeline.runtime.console import log, quiet, without_secrets
from pipeline.runtime.places import can_track, persistent_path
from pipeline.runtime.tracking import registry
from pipeline.workflows.common.config import Config

if TYPE_CHECKING:
    from pipeline.runtime.tracking.runs import Run


class Output:
    """A job's output folder and its MLflow run. Nothing is written before `claimed` is entered."""

    def __init__(self, text: str, job: str) -> None:
        self.folder = persistent_path(text, "output")
        self._earlier = read_manifest(self.folder, job) or {}
        self._manifest: dict[str, Any] = {"job": job}
        self._additions: dict[str, Any] = {}
        self._input: Location | None = None
        self._run: Run | None = None

    def pin(self, model: str) -> registry.Pinned:
        """The prior that `model` names, or the one that it named when this output was started."""
        given, earlier = without_secrets(model), self._earlier.get("model", {})
        if earlier.get("given") == given and model.startswith("models:"):
            now = registry.resolve(model)
            if now != earlier["uri"]:
                log(f"{model} has moved to {now}. This output keeps {earlier['uri']}, which it was started with.")
            model = earlier["uri"]
        pinned = registry.pin(model)
        if earlier and earlier["digest"] != pinned.digest:
            for edition in (each for each in registry.earlier_editions(pinned) if each.digest == earlier["digest"]):
                log(f"{model} has newer weights. This output keeps {edition.uri}, which it was started with.")
                pinned = edition
        self._manifest["model"] = {"given": given, "uri": pinned.uri, "digest": pinned.digest}
        return pinned

    @property
    def is_new(self) -> bool:
        return not self._earlier

    def began_with(self, feature: str) -> bool:
        """Whether a version that had this feature began the output. A new output records that one did."""
        if self.is_new or self._earlier.get(feature):
            self._additions[feature] = True
        return feature in self._additions

    def noted(self, key: str) -> Any:
        return self._earlier.get(key)

    def note(self, key: str, value: Any) -> None:
        """Within `claimed`: keep a value for the next run."""
        self._record[key] = value
        self._write_manifest()

    def external(self, text: str, key: str) -> Location:
        """Parse a place that the job reads, and refuse it if it lies inside the output."""
        source = Location.parse(text, key)
        if self.folder.holds(source) or self.folder.real().holds(source.real()):
            raise Refused(f"{key} {source} lies inside output {self.folder}. Choose another output.")
        return source

    def read_from(self, text: str) -> Location:
        """Parse the job's input, and record it as the one that this output belongs to."""
        self._input = source = self.external(text, "input")
        self._manifest["input"] = {"given": without_secrets(text), "resolved": str(source)}
        return source

    def check(
        self,
        settings: Mapping[str, Any],
        has_results: Callable[[], bool],
        implied: Mapping[str, Any] | None = None,
        compare_input: Callable[[], str | None] | None = None,
    ) -> None:
        """`settings` are those that change results. Where nothing has succeeded yet, they may still be fixed.

        `implied` are the values that outputs have which were stored before there was such a setting.
        `compare_input` is asked if the input's place has changed, and says why it is not the same input, or None.
        """
        self._compare_input = compare_input and cache(compare_input)
        self._implied = dict(implied or {})
        self._manifest["settings"], self._has_results = settings, has_results
        self._starts_afresh()

    def check_plan_version(self, version: int) -> None:
        """Record the solver's plan version in a new output, and say so if this one was begun under another."""
        earlier = self._earlier.get("plan_version", 1)
        if self._earlier and earlier != version and self._has_results():
            log(
                f"This output was begun with version {earlier} of the solver's plans, and goes on with version "
                f"{version}. Its rows stay as they are. For rows that are all alike, choose another output."
            )
        else:
            self._additions["plan_version"] = version

    def _starts_afresh(self) -> bool:
        difference = self._earlier and self._difference()
        if difference and self._has_results():
            raise Refused(
                f"output {self.folder} holds results of other settings: {difference}. "
                "Choose another output, or run with the same settings."
            )
        return not self._earlier or bool(difference)

    def _difference(self) -> str | None:
        before, now = self._earlier, self._manifest
        if "model" in now and before["model"]["digest"] != now["model"]["digest"]:
            same = " with other weights" if before["model"]["uri"] == now["model"]["uri"] else ""
            return f"model was {before['model']['uri']}, and is now {now['model']['uri']}{same}"
        if "input" in now and (difference := self._input_difference(before["input"], now["input"])):
            return difference
        return first_difference(self._implied | before["settings"], now["settings"])

    def _input_difference(self, before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
        """A disk may be mounted elsewhere, and a submitted job's folder moves. But `input=.` may be another box."""
        if before["resolved"] == now["resolved"] or (not self._compare_input and before["given"] == now["given"]):
            return None
        change = f"input was {before['resolved']}, and is now {now['resolved']}"
        if not (self._compare_input and self._has_results()):
            return change
        if cause := self._compare_input():
            return f"{change}, {cause}"
        self._additions["input"] = now
        return None

    @contextmanager
    def claimed(self, config: Config, cluster: Cluster, store: RowStore | None, tracked: bool = True) -> Iterator[None]:
        """Take the folder. Whatever is finished is stored, however the job ends."""
        with cluster.leased("output", self.folder, f"output {self.folder}") as lease:
            # Another job may have had the folder since we first looked.
            self._earlier = read_manifest(self.folder, self._manifest["job"]) or {}
            fresh = self._starts_afresh()
            self._record = (self._manifest | {"mlflow_run": None} if fresh else self._earlier) | self._additions
            if store:
                if fresh:
                    store.clear()
                store.open(lease.confirm)
                store.folder.sweep()
            if cluster.engine == "auto" and (lease.after_crash or (store and _a_row_ended_its_process(store))):
                cluster.engine = "ray"
            if tracked and not can_track():
                log("MLFLOW_TRACKING_URI is not set, so this submitted job is not tracked.")
            with ExitStack() as self._cleanup:
                self._config, self._tracked, self._run = config, tracked and can_track(), None
                # A rerun that finds nothing to do need not wait seconds for MLflow.
                self.mlflow_run(needed=self._record.get("mlflow_has") != self._summary_digest())
                self._write_manifest()
                if store:
                    self._cleanup.callback(store.flush)
                yield
            if self._run:
                self._record["mlflow_has"] = self._summary_digest()
                self._write_manifest()

    def mlflow_run(self, needed: bool) -> "Run | None":
        """The output's run, if it is open or `needed`, and if there is an MLflow."""
        if needed and self._tracked and not self._run:
            from pipeline.runtime.tracking import lineage
            from pipeline.runtime.tracking.runs import Tracking

            job, model = self._manifest["job"], self._manifest["model"]
            self._cleanup.enter_context(quiet(self._config.verbose))
            opened = Tracking().run(job, f"{job}-{self.folder.name}", self._record.get("mlflow_run"))
            self._run = run = self._cleanup.enter_context(opened)
            run.log_params(self._config.recorded().model_dump(mode="json") | {"pinned": model})
            lineage.log_model_input(run, model["uri"], model["digest"])
            if self._input:
                lineage.log_dataset(run, job, self._input)
            self._record["mlflow_run"] = run.id
            self._write_manifest()
        return self._run

    def _summary_digest(self) -> str:
        """A digest of the stored summary, and of which MLflow is to have it."""
        summary, tracking = self.folder / SUMMARY, without_secrets(os.environ.get("MLFLOW_TRACKING_URI", ""))
        return hashlib.sha256(tracking.encode() + (summary.read() if summary.exists() else b"")).hexdigest()

    def _write_manifest(self) -> None:
        if self._record != self._earlier:
            write_json(self.folder / MANIFEST, self._record)
            self._earlier = dict(self._record)


def _a_row_ended_its_process(store: RowStore) -> bool:
    """Whether a stored row failed by ending its worker. It is tried again, and inline it would end the job."""
    failed = len(store.stored.records) > store.stored.finished
    return failed and any(PROCESS_ENDED in (row.get("error") or "") for row in store.rows(["id", "error"]))
