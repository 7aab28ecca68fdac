"""Every job on two Ray nodes that have a logical GPU each. Only the workers' torch device is replaced."""

import json

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from PIL import Image

from pipeline import load_prior
from tests.servers import servers
from tests.support import crop, noisy_row, png, psnr, results, with_noise, write_rows

pytestmark = pytest.mark.slow
LOGICAL = "plugins=tests.plugins.logical_gpus"
TINY = ("network.preset=tiny", "batch_size=8")


@pytest.fixture(scope="module")
def cluster():
    with servers() as started:
        started.start_head(gpus=1)
        started.start_node(gpus=1)
        yield started


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for index in range(12):
        (folder / f"{index}.png").write_bytes(png(crop(index)))
    return folder


def test_a_prior_is_trained_on_photographs_and_restores_others_by_ray_job_submit(cluster, real_data, tmp_path):
    for folder in ("training", "scans"):
        (tmp_path / folder).mkdir()
    for file in sorted((real_data / "bsds200").glob("*.jpg"))[:12]:
        (tmp_path / "training" / file.name).symlink_to(file)
    truths = {file.name: np.asarray(Image.open(file))[:96, :128] for file in sorted(real_data.glob("kodak12/*"))[:4]}
    for name, truth in truths.items():
        Image.fromarray(with_noise(truth, 25)).save(tmp_path / "scans" / name)

    places = [f"input={tmp_path}/training", f"checkpoints={tmp_path}/checkpoints"]
    plugins = "plugins=[tests.plugins.logical_gpus,tests.plugins.unlike_hardware]"
    cluster.submit(
        "job", "train", *places, "name=photos", "patches=true", "size=16", "steps=40", "batch_size=8", plugins
    )
    assert "on 2 workers with one GPU and 1 core each" in cluster.succeeded("job")
    client = MlflowClient(cluster.tracking_uri, cluster.tracking_uri)
    run = client.get_model_version_by_alias("photos", "champion").run_id
    # The ranks drift apart between two reports, but never further, and they end alike.
    drift = [point.value for point in client.get_metric_history(run, "weight_drift")]
    assert (len(drift), min(drift) > 0, max(drift) < 1e-5) == (20, True, True)
    with open(client.download_artifacts(run, "workers.json", str(tmp_path))) as file:
        first, second = json.load(file)
    assert (first["weights"] == second["weights"], first["last_images"] == second["last_images"]) == (True, False)

    places = [f"input={tmp_path}/scans", f"output={tmp_path}/out", "model=models:/photos@champion"]
    cluster.submit("job", "restore", *places, LOGICAL)
    cluster.succeeded("job")
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["rows_by_worker"] == [2, 2]
    assert "2 workers with one GPU" in (tmp_path / "out" / "report.html").read_text()
    for name, truth in truths.items():
        restored = np.asarray(Image.open(tmp_path / "out" / "images" / f"{name}.png"))
        assert psnr(restored, truth) > psnr(with_noise(truth, 25), truth) + 3


def test_sample_and_evaluate(cluster, prior_folder, photos, tmp_path):
    cluster.drive(
        "job", "sample", f"model={prior_folder}", f"output={tmp_path}/s", "count=4", "sampler.steps=2", LOGICAL
    )
    cluster.succeeded("job")
    assert [row["status"] for row in results(tmp_path / "s").values()] == ["ok"] * 4
    cluster.drive("job", "evaluate", f"model={prior_folder}", f"input={photos}", f"output={tmp_path}/e", LOGICAL)
    assert "Evaluated 12 images" in cluster.succeeded("job")
    assert all("with one GPU" in (tmp_path / name / "report.html").read_text() for name in "se")


def test_retrain_scores_a_challenger_against_the_champion(cluster, prior_folder, photos, tmp_path):
    client = MlflowClient(cluster.tracking_uri, cluster.tracking_uri)
    client.create_registered_model("nightly")
    client.create_model_version("nightly", prior_folder.as_uri())
    client.set_registered_model_alias("nightly", "champion", "1")
    options = [f"checkpoints={tmp_path}", "name=nightly", "holdout=0.4", "steps=4", "batch_size=4", "workers=1"]
    cluster.drive("job", "retrain", f"input={photos}", *options, LOGICAL)
    log = cluster.succeeded("job")
    assert "1 worker with one GPU" in log
    assert "for models:/nightly/1. That is a gain of" in log


def test_the_demo_which_also_degrades(cluster, tmp_path):
    cluster.drive("job", "demo", f"output={tmp_path}", "steps=2", LOGICAL)
    assert "2 workers with one GPU" in cluster.succeeded("job")
    assert [row["status"] for row in results(tmp_path / "restored").values()] == ["ok"] * 12
    assert load_prior(next(tmp_path.glob("checkpoints/*/step-2"))).card.patches


def test_doctor_passes_every_node_and_gpu(cluster, tmp_path):
    cluster.drive("job", "doctor", f"storage={tmp_path}", LOGICAL)
    lines = cluster.succeeded("job").splitlines()
    for check in ("versions", "storage", "GPU", "driver", "compiler", "training", "restoration", "all-reduce"):
        assert sum(f"GPU 1  {check:<11}  ok" in line for line in lines) == 2, lines
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
@pytest.mark.parametrize("job", ["restore", "train", "doctor"])
def test_a_gpu_that_torch_cannot_use_is_refused_with_torchs_cause(cluster, photos, tmp_path, job):
    with pytest.raises((AssertionError, RuntimeError)) as torchs:
        torch.cuda.init()
    arguments = {
        "restore": [f"input={photos}", f"output={tmp_path}"],
        "train": [f"input={photos}", f"checkpoints={tmp_path}", "name=never", *TINY],
        "doctor": [],
    }
    cluster.drive("job", job, *arguments[job])
    code, log = cluster.finish("job")
    assert code == 2, log
    for words in (str(torchs.value).rstrip("."), "cannot use CUDA", "device=cpu"):
        assert " ".join(words.split()) in " ".join(log.split())
    assert "Traceback" not in log


def test_restoration_uses_a_node_that_returns(cluster, prior_folder, tmp_path):
    file = write_rows(tmp_path / "in.parquet", [noisy_row(index, index) for index in range(600)])
    (slow := cluster.folder / "slow").touch()
    options = [f"model={prior_folder}", "batch_size=4", "plugins=[tests.plugins.logical_gpus,tests.plugins.paced]"]
    cluster.drive("job", "restore", f"input={file}", f"output={tmp_path}/out", *options)
    cluster.until("job", lambda: list(tmp_path.glob("out/results/*.parquet")))
    cluster.kill("node")
    cluster.until("job", lambda: "A node is gone. Going on with 1 worker" in cluster.log("job"))
    cluster.start_node(gpus=1)
    cluster.until("job", lambda: "A node is back. Going on with 2 workers" in cluster.log("job"))
    slow.unlink()
    cluster.succeeded("job")
    assert [row["status"] for row in results(tmp_path / "out").values()] == ["ok"] * 600
    # The last pool's two workers did nearly all of it.
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["rows_by_worker"][1] > 100
