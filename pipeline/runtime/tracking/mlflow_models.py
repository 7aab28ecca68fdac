"""Priors in MLflow: logging them, and finding and downloading the one that `models:/` or `runs:/` names."""

import re
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from mlflow.models import Model
from mlflow.pyfunc import add_to_model

from pipeline.errors import Refused
from pipeline.networks.checkpoints.hub import check_file_size
from pipeline.networks.prior import CARD, WEIGHTS, Prior, read_card
from pipeline.runtime.console import without_secrets
from pipeline.runtime.pyfunc import SIGNATURE
from pipeline.runtime.tracking.runs import Run, Tracking, artifact_faults, may_be_missing
from pipeline.runtime.tracking.source import own_requirement
from pipeline.runtime.tracking.versions import CHAMPION

MLMODEL = "MLmodel"
_REGISTERED = re.compile(r"models:/+(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+|latest))/?")
_LOGGED = re.compile(r"runs:/+(?P<run>[\w.-]+)/(?P<folder>step-\d+)/?")


def find_version(model: str) -> tuple[str, str, str]:
    """Its name, its version, and where its files are."""
    tracking, parts = Tracking(), _REGISTERED.fullmatch(model)
    if not parts:
        raise Refused(f"model is {model}. Write models:/NAME@ALIAS, such as @{CHAMPION}, or models:/NAME/VERSION.")
    if tracking.has_no_models:
        raise Refused(
            f"model {model} is unknown: there is no MLflow at {tracking}. Train it, or set MLFLOW_TRACKING_URI."
        )
    name = parts["name"]
    with tracking.reaching() as client:
        with may_be_missing():
            if parts["alias"]:
                found = client.get_model_version_by_alias(name, parts["alias"])
            elif parts["version"] == "latest":
                found = max(client.get_registered_model(name).latest_versions, key=lambda each: int(each.version))
            else:
                found = client.get_model_version(name, parts["version"])
            return name, str(found.version), client.get_model_version_download_uri(name, found.version)
        known = [
            f"{each.name}@{alias}" for each in client.search_registered_models(max_results=20) for alias in each.aliases
        ]
    raise Refused(f"model {model} is unknown to MLflow at {tracking}. It has: {', '.join(known) or 'no models'}.")


def _find_checkpoint(tracking: Tracking, model: str) -> tuple[str, str]:
    """Its URI by run id, and where its files are. The run may be given by name."""
    parts = _LOGGED.fullmatch(model)
    if not parts:
        raise Refused(f"model is {model}. Write runs:/RUN/step-N, with a training run's id or name.")
    if not tracking.has_no_runs:
        with tracking.reaching() as client, artifact_faults():
            experiments = [each.experiment_id for each in client.search_experiments()]
            for attribute in ("run_id", "run_name"):
                for run in client.search_runs(experiments, f"attributes.{attribute} = '{parts['run']}'", max_results=1):
                    steps = [
                        each.path for each in client.list_artifacts(run.info.run_id) if each.path.startswith("step-")
                    ]
                    if parts["folder"] not in steps:
                        raise Refused(
                            f"model {model} is unknown. That run has: {', '.join(steps) or 'no checkpoints'}."
                        )
                    return f"runs:/{run.info.run_id}/{parts['folder']}", f"{run.info.artifact_uri}/{parts['folder']}"
    raise Refused(f"model {model} is unknown: MLflow at {tracking} has no such run. Check MLFLOW_TRACKING_URI.")


def download_prior(model: str) -> tuple[str, Prior]:
    """Its URI, with a version or a run id in place of any alias or name, and the prior."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    tracking = Tracking()
    if model.startswith("runs:"):
        uri, source = _find_checkpoint(tracking, model)
    else:
        name, number, source = find_version(model)
        uri = f"models:/{name}/{number}"
    with tracking.reaching(), artifact_faults(), tempfile.TemporaryDirectory() as scratch:
        repository = get_artifact_repository(source, tracking_uri=tracking.uri, registry_uri=tracking.registry_uri)
        present = {Path(each.path).name: each.file_size for each in repository.list_artifacts("")}
        for needed in {CARD, WEIGHTS} - present.keys():
            raise Refused(f"model {uri} is not a whole prior: {without_secrets(source)} has no {needed}. Use another.")
        for name in (CARD, WEIGHTS):
            check_file_size(name, present[name] or 0)
        files = {name: Path(repository.download_artifacts(name, scratch)).read_bytes() for name in (CARD, WEIGHTS)}
    return uri, Prior.from_files(files, uri)


def log_prior(run: Run, folder: str, files: Mapping[str, bytes]) -> None:
    """A prior's own files, and beside them what `mlflow.pyfunc` needs. MLmodel comes last, and marks it as whole."""
    foreign = read_card(files[CARD], CARD).network.kind == "diffusers"
    libraries = ("mlflow", "torch", "safetensors", "pydantic", *(["diffusers"] if foreign else []))
    model = Model(run_id=run.id, artifact_path=folder, signature=SIGNATURE)
    add_to_model(model, loader_module="pipeline.runtime.pyfunc")
    pinned = [own_requirement(), *(f"{name}=={version(name).partition('+')[0]}" for name in libraries)]
    requirements = "".join(f"{line}\n" for line in pinned)
    run.log_files({**files, "requirements.txt": requirements.encode(), MLMODEL: model.to_yaml().encode()}, folder)
