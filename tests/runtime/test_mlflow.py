"""Where MLflow's records go, and what they hold."""

import subprocess
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient

import pipeline
from pipeline.cli import main
from pipeline.data.storage.location import Location
from pipeline.networks import loading
from pipeline.runtime.tracking import lineage, mlflow_models, registry, source, versions
from pipeline.runtime.tracking.runs import Tracking
from tests.support import ROOT, crop, small_prior

PRIOR = small_prior(classes=("cat", "dog"))


def register(name):
    with Tracking().run("train", name) as run:
        mlflow_models.log_prior(run, "step-1", PRIOR.files())
        versions.register(run, name, "step-1", {})
    return run


@pytest.fixture(scope="module")
def run():
    return register("logged")


@pytest.fixture(scope="module")
def model(run):
    return mlflow.pyfunc.load_model(f"{run.artifact_uri}/step-1")


def test_a_registered_prior_loads_from_python(run):
    for name in ("models:/logged@champion", f"runs:/{run.id}/step-1"):
        assert pipeline.load_prior(name).digest() == PRIOR.digest()
    with pytest.raises(pipeline.Refused, match=r"Use pipeline\.load_prior"):
        loading.load_prior("models:/logged@champion")
    with pytest.raises(pipeline.Refused, match="logged@champion"):
        pipeline.load_prior("models:/other@champion")


def test_a_logged_prior_has_a_signature_and_requires_scorepipe(run, model):
    signature = model.metadata.signature
    assert (signature.inputs.input_names(), len(signature.outputs)) == (["noisy", "sigma", "id", "label"], 1)
    requirements = mlflow.artifacts.load_text(f"{run.artifact_uri}/step-1/requirements.txt").split()
    assert f"scorepipe=={pipeline.__version__}" in requirements


@pytest.mark.parametrize("images", [1, 2])
def test_the_signature_lets_through_every_form_of_call(model, images):
    noisy = np.stack([crop(index) for index in range(images)])
    expected = (PRIOR(torch.from_numpy(noisy) * 2 - 1, torch.full((images,), 0.2)) + 1) / 2
    for call in (
        {"noisy": noisy, "sigma": 0.1},
        {"noisy": noisy.astype(float).tolist(), "sigma": [0.1]},
        {"noisy": list(noisy), "sigma": np.full(images, 0.1)},
        pd.DataFrame({"noisy": list(noisy), "sigma": 0.1}),
    ):
        np.testing.assert_allclose(model.predict(call), expected, atol=1e-5)
    columns = {"id": ["ab", "cd"][:images], "label": ["dog", "cat"][:images]}
    samples = model.predict(columns)
    assert samples.shape == (images, 3, 16, 16)
    np.testing.assert_array_equal(model.predict(pd.DataFrame(columns)), samples)


def test_inputs_are_logged_once_however_often_a_run_resumes(run):
    for _ in range(2):
        lineage.log_dataset(run, "training", Location.parse("/data/it's here", "input"), "ab" * 32, 7)
        lineage.log_model_input(run, "models:/logged/1", PRIOR.digest())
    inputs = run.client.get_run(run.id).inputs
    ((dataset,), (used,)) = inputs.dataset_inputs, inputs.model_inputs
    assert (dataset.dataset.digest, dataset.tags[0].value) == ("ab" * 16, "training")
    assert mlflow.data.get_source(dataset).uri == "/data/it's here"
    assert run.client.get_logged_model(used.model_id).params == {"uri": "models:/logged/1", "digest": PRIOR.digest()}


def test_a_run_names_the_source_commit(run, monkeypatch):
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()
    assert run.client.get_run(run.id).data.tags.get("mlflow.source.git.commit", "") == head
    monkeypatch.setenv("SCOREPIPE_COMMIT", "abc123")
    assert source.source_commit() == "abc123"


def test_an_install_from_git_is_required_by_its_commit_and_without_its_password(monkeypatch):
    origin = {"url": "https://me:secret@example.org/scorepipe.git", "vcs_info": {"commit_id": "abc"}}
    monkeypatch.setattr(source, "_git_origin", lambda: origin)
    assert source.own_requirement() == "scorepipe @ git+https://example.org/scorepipe.git@abc"


def test_models_go_to_the_registry_that_mlflow_registry_uri_names(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri := f"sqlite:///{tmp_path}/registry.db")
    register("apart")
    assert pipeline.load_prior("models:/apart@champion").digest() == PRIOR.digest()
    assert [each.name for each in MlflowClient(uri, uri).search_registered_models()] == ["apart"]
    monkeypatch.delenv("MLFLOW_REGISTRY_URI")
    assert not Tracking().client.search_registered_models("name = 'apart'")


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile"])
def test_databricks_is_a_server(uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert (str(Tracking()), Tracking().has_no_runs) == (uri, False)


def test_unity_catalog_is_refused_before_any_training(monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks-uc")
    with pytest.raises(pipeline.Refused, match="Unity Catalog"):
        Tracking().check()


def test_the_database_stays_in_a_working_folder_with_an_odd_name(tmp_path, monkeypatch):
    (folder := tmp_path / "my%20scans? #1 é").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.delenv("SCOREPIPE_HOME")
    register("odd")
    assert pipeline.load_prior("models:/odd@champion").digest() == PRIOR.digest()
    assert (list(tmp_path.iterdir()), (folder / ".scorepipe" / "mlflow.db").is_file()) == ([folder], True)


def test_a_database_that_format_1_put_outside_such_a_folder_is_still_used_by_that_folder_alone(tmp_path, monkeypatch):
    home = tmp_path / "my%20scans" / ".scorepipe"
    client = MlflowClient(f"sqlite:///{home}/mlflow.db", f"sqlite:///{home}/mlflow.db")
    client.create_experiment("scorepipe", (home / "artifacts").as_uri())
    assert (tmp_path / "my scans" / ".scorepipe" / "mlflow.db").is_file()
    monkeypatch.setenv("SCOREPIPE_HOME", str(home))
    assert Tracking().client.get_experiment_by_name("scorepipe")
    monkeypatch.setenv("SCOREPIPE_HOME", str(tmp_path / "m%79 scans" / ".scorepipe"))
    assert Tracking().has_no_runs


@pytest.mark.parametrize("scheme", ["http", "postgresql+psycopg"])
def test_a_verbose_job_does_not_print_mlflows_password(scheme, dead_port, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}://me:hunter2@127.0.0.1:{dead_port}")
    code = (
        "import sys, mlflow.store.db.utils as db, pipeline.cli; db.MAX_RETRY_COUNT = 2; sys.exit(pipeline.cli.main())"
    )
    command = [sys.executable, "-c", code, "promote", "model=models:/a/1", "verbose=true"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, True)
    assert "hunter2" not in done.stdout + done.stderr


def test_an_error_that_nobody_foresaw_does_not_print_a_password_either(monkeypatch, capsys):
    uri = "http://me:" + "hunter2@host"
    monkeypatch.setattr(registry, "pin", lambda model: int(uri))
    assert main(["promote", "model=models:/a/1"]) == 1
    printed = capsys.readouterr().err
    assert ("ValueError" in printed, "hunter2" in printed) == (True, False)
