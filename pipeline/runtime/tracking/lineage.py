"""The datasets and the models that a run used, as MLflow's inputs."""

import hashlib
import json
import re

from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelInput
from mlflow.exceptions import MlflowException

from pipeline.data.storage.location import Location, printable
from pipeline.runtime.tracking.runs import Run

DIGEST_CHARACTERS, MAX_NAME_CHARACTERS = 32, 200
"""Within what MLflow stores of each."""


def log_dataset(run: Run, context: str, place: Location, digest: str | None = None, images: int | None = None) -> None:
    """Without a `digest` of its content, a dataset is known by its place. MLflow ignores one that the run has."""
    uri = printable(str(place))
    dataset = Dataset(
        name=uri[-MAX_NAME_CHARACTERS:],
        digest=(digest or hashlib.sha256(uri.encode()).hexdigest())[:DIGEST_CHARACTERS],
        source_type=place.scheme or "local",
        source=json.dumps({"uri": uri}),
        profile=None if images is None else json.dumps({"num_rows": images}),
    )
    run.client.log_inputs(run.id, datasets=[DatasetInput(dataset, [InputTag("mlflow.data.context", context)])])


def log_model_input(run: Run, uri: str, digest: str) -> None:
    """An input must be one of MLflow's logged models, so each prior gets one that holds only its URI and its digest."""
    client, found = run.client, run.client.get_run(run.id)
    experiment, name = found.info.experiment_id, re.sub(r"[^A-Za-z0-9_]+", "-", uri)[-MAX_NAME_CHARACTERS:].strip("-")
    try:
        same = f"name = '{name}' AND params.digest = '{digest}'"
        model = next(iter(client.search_logged_models([experiment], same, max_results=1)), None)
    except MlflowException as error:
        # A server older than MLflow 3 has no logged models.
        if error.error_code == "ENDPOINT_NOT_FOUND":
            return
        raise
    if model is None:
        model = client.create_logged_model(experiment, name, params={"uri": printable(uri), "digest": digest})
        client.finalize_logged_model(model.model_id, "READY")
    if model.model_id not in {each.model_id for each in found.inputs.model_inputs}:
        client.log_inputs(run.id, models=[LoggedModelInput(model.model_id)])
