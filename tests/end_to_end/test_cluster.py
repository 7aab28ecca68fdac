"""Two Ray nodes and an MLflow server: submitted jobs, and jobs whose processes are killed."""

import json
import os
import signal
import time

import numpy as np
import pytest
from mlflow import MlflowClient

from benchmarks.chaos import VICTIMS, Chaos
from tests.servers import servers, wait_for
from tests.support import crop, noisy_row, png, results, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two_nodes():
    with servers() as cluster:
        cluster.start_head()
        cluster.start_node()
        cluster.start_mlflow()
        yield cluster


@pytest.fixture(scope="module")
def client(two_nodes):
    return MlflowClient(two_nodes.tracking_uri, two_nodes.tracking_uri)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """On fewer images than a batch."""
    folder = tmp_path_factory.mktemp("photos")
    for index in range(3):
        (folder / f"{index}.png").write_bytes(png(crop(index)))
    checkpoints = tmp_path_factory.mktemp("checkpoints")
    places = [f"input={folder}", f"checkpoints={checkpoints}"]
    return checkpoints, ["configs/train.yaml", *places, "size=16", "steps=12", "batch_size=7", "previews=false"]


@pytest.fixture(scope="module")
def calm_run(two_nodes, training):
    """What it printed."""
    two_nodes.submit("job", "train", *training[1], "run=calm")
    return two_nodes.succeeded("job")


def test_submitted_jobs_train_and_restore_on_both_nodes(two_nodes, client, calm_run, tmp_path):
    assert "on 2 workers with 1 core each" in calm_run
    version = client.get_model_version_by_alias("laptop", "champion")
    assert len(client.get_metric_history(version.run_id, "loss")) == 12

    write_rows(tmp_path / "measurements" / "a.parquet", [noisy_row(index, index) for index in range(8)])
    two_nodes.submit(
        "job", "restore", "configs/restore.yaml", f"input={tmp_path}/measurements", f"output={tmp_path}/out"
    )
    code, log = two_nodes.finish("job")
    assert code == 0, log
    rows = results(tmp_path / "out")
    assert [(rows[index]["status"], rows[index]["model"]) for index in range(8)] == [("ok", "models:/laptop/1")] * 8
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["rows_by_worker"] == [4, 4]
    assert not list((tmp_path).glob(".scorepipe-*"))


def test_training_outlasts_a_killed_driver_and_mlflow_and_is_registered_once_with_the_calm_runs_weights(
    two_nodes, client, training, calm_run
):
    checkpoints, arguments = training
    arguments = [*arguments, "name=rough", "run=rough", "checkpoint_every=4", "plugins=tests.plugins.gated"]
    gate = checkpoints / "rough" / "hold-6"
    gate.parent.mkdir()
    gate.touch()
    two_nodes.drive("job", "train", *arguments)
    two_nodes.until("job", gate.read_bytes)
    run_id = json.loads((gate.parent / "run.json").read_text())["mlflow_run"]
    wait_for(lambda: len(client.get_metric_history(run_id, "loss")) == 5, "the metrics")
    two_nodes.kill("job")
    for pulse in gate.parent.glob(".lease-*.pulse"):
        os.utime(pulse, (time.time() - 60,) * 2)

    two_nodes.drive("job", "train", *arguments)
    two_nodes.until("job", lambda: "from step 4" in two_nodes.log("job"))
    two_nodes.kill("mlflow")
    gate.unlink()
    code, log = two_nodes.finish("job")
    assert code == 1
    assert "Training goes on" in log
    assert "The weights are safe" in log
    assert "Traceback" not in log

    two_nodes.start_mlflow()
    two_nodes.drive("job", "train", *arguments)
    code, log = two_nodes.finish("job")
    assert code == 0, log
    assert [(each.version, each.run_id) for each in client.search_model_versions("name = 'rough'")] == [("1", run_id)]
    assert sorted(point.step for point in client.get_metric_history(run_id, "loss")) == list(range(1, 13))
    assert {"step-4", "step-8", "step-12"} <= {each.path for each in client.list_artifacts(run_id)}
    weights = [(checkpoints / run / "step-12" / "weights.safetensors").read_bytes() for run in ("calm", "rough")]
    assert weights[0] == weights[1]


def test_a_node_that_has_sigterm_gets_a_checkpoint_saved_and_training_goes_on_without_it(two_nodes, training):
    checkpoints, arguments = training
    gate = checkpoints / "drained" / "hold-6"
    gate.parent.mkdir()
    gate.touch()
    two_nodes.drive("job", "train", *arguments, "name=drained", "run=drained", "plugins=tests.plugins.gated")
    two_nodes.until("job", gate.read_bytes)
    two_nodes.processes["node"].send_signal(signal.SIGTERM)
    time.sleep(3)
    gate.unlink()
    code, log = two_nodes.finish("job")
    two_nodes.start_node()
    assert code == 0, log
    assert "Going on from step 6" in log
    assert "Going on with 1 worker" in log


@pytest.fixture(scope="module")
def chaos(two_nodes):
    return Chaos(two_nodes, rows=120)


@pytest.mark.parametrize("victim", VICTIMS)
def test_a_restoration_that_is_struck_midway_ends_with_the_calm_runs_rows(chaos, victim):
    found = chaos.trial(victim, victim, lambda _: chaos.stored(victim), np.random.default_rng(0))
    assert 0 < found["stored"] < found["rows"] == 120
    assert (found["kept"] < 120) == (victim == "driver")
