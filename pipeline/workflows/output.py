"""An output folder belongs to one job with one set of settings, so running a job again is safe."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from pipeline.data.outputs import MANIFEST, first_difference, read_manifest, write_json
from pipeline.data.rows import RowStore
from pipeline.data.storage import Location
from pipeline.errors import Refused
from pipeline.runtime import lineage, registry
from pipeline.runtime.cluster import Cluster
from pipeline.runtime.console import say
from pipeline.runtime.places import durable
from pipeline.runtime.tracking import Run, Tracking, can_track, without_secrets
from pipeline.workflows.job import Config


class Output:
    """Nothing is written before `claimed`."""

    def __init__(self, text: str, job: str) -> None:
        self.folder = durable(text, "output")
        self._earlier = read_manifest(self.folder, job) or {}
        self._manifest: dict[str, Any] = {"job": job}
        self._input: Location | None = None

    def pin(self, model: str) -> registry.Pinned:
        """The prior that `model` names, or the one that it named when this output was started."""
        given, earlier = without_secrets(model), self._earlier.get("model", {})
        if earlier.get("given") == given and model.startswith("models:"):
            now = registry.resolve(model)
            if now != earlier["uri"]:
                say(f"{model} has moved to {now}. This output keeps {earlier['uri']}, which it was started with.")
            model = earlier["uri"]
        pinned = registry.pin(model)
        self._manifest["model"] = {"given": given, "uri": pinned.uri, "digest": pinned.digest}
        return pinned

    @property
    def is_new(self) -> bool:
        return not self._earlier

    def apart(self, text: str, key: str) -> Location:
        """A place that the job reads, and so must never write to."""
        source = Location.parse(text, key)
        if self.folder.holds(source) or self.folder.real().holds(source.real()):
            raise Refused(f"{key} {source} lies inside output {self.folder}. Choose another output.")
        return source

    def read_from(self, text: str) -> Location:
        """The job's input."""
        self._input = source = self.apart(text, "input")
        self._manifest["input"] = {"given": without_secrets(text), "resolved": str(source)}
        return source

    def check(
        self, settings: Mapping[str, Any], has_results: Callable[[], bool], implied: Mapping[str, Any] | None = None
    ) -> None:
        """`settings` are those that change results. Where nothing has succeeded yet, they may still be mended.

        `implied` are the values that outputs have which were stored before there was such a setting.
        """
        self._implied = dict(implied or {})
        self._manifest["settings"], self._has_results = settings, has_results
        self._starts_afresh()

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
        # A submitted job's working directory moves, and so may a whole project: either spelling will do.
        if "input" in now and not before["input"].items() & now["input"].items():
            return f"input was {before['input']['resolved']}, and is now {now['input']['resolved']}"
        return first_difference(self._implied | before["settings"], now["settings"])

    @contextmanager
    def claimed(
        self, config: Config, cluster: Cluster, store: RowStore | None, tracked: bool = True
    ) -> Iterator[Run | None]:
        """Take the folder, and give the output's MLflow run. Whatever is finished is stored, however the job ends."""
        with ExitStack() as cleanup:
            lease = cleanup.enter_context(cluster.leased("output", self.folder, f"output {self.folder}"))
            # Another job may have had the folder since we first looked.
            job, run = self._manifest["job"], None
            self._earlier = read_manifest(self.folder, job) or {}
            fresh = self._starts_afresh()
            if store:
                if fresh:
                    store.clear()
                store.open(lease.confirm)
                store.folder.sweep()
            if tracked and can_track():
                earlier = None if fresh else self._earlier.get("mlflow_run")
                run = cleanup.enter_context(Tracking().run(job, f"{job}-{self.folder.name}", earlier))
                run.log_params(config.recorded().model_dump(mode="json") | {"pinned": self._manifest["model"]})
                lineage.log_model_input(run, self._manifest["model"]["uri"], self._manifest["model"]["digest"])
                if self._input:
                    lineage.log_dataset(run, job, self._input)
            elif tracked:
                say("MLFLOW_TRACKING_URI is not set, so this submitted job is not tracked.")
            manifest = (self._manifest if fresh else self._earlier) | {"mlflow_run": run and run.id}
            if manifest != self._earlier:
                write_json(self.folder / MANIFEST, manifest)
            if store:
                cleanup.callback(store.flush)
            yield run
