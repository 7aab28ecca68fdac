"""Ray on two nodes, MLflow on PostgreSQL with a password, and S3 for all that is stored."""

import io
import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mlflow import MlflowClient

from pipeline.data.storage.location import Location
from tests.servers import free_port, servers
from tests.support import crop, noisy_row, png

PROGRAMS = os.environ.get("SCOREPIPE_TEST_SERVERS", "")
BUCKET = "s3://scorepipe"
SECRETS = ("AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "MLFLOW_TRACKING_PASSWORD", "RAY_AUTH_TOKEN")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PROGRAMS, reason="SCOREPIPE_TEST_SERVERS does not name a folder with weed and postgres"),
]


def s3(path):
    return Location.parse(f"{BUCKET}/{path}", "path")


def start_postgres(cluster):
    """Gives its URI, which holds no password."""
    folder, port = cluster.folder / "postgres", str(free_port())
    folder.mkdir()
    (folder / "password").write_text(cluster.env["PGPASSWORD"])
    # PostgreSQL refuses to run as root.
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    if user:
        cluster.folder.chmod(0o755)
        shutil.chown(folder, "nobody")
    initdb = [Path(PROGRAMS, "initdb"), "-D", "data", "-U", "mlflow", "--auth=scram-sha-256", "--pwfile=password"]
    subprocess.run(initdb, cwd=folder, check=True, capture_output=True, **user)
    address = ["-h", "127.0.0.1", "-p", port]
    cluster.launch("postgres", [Path(PROGRAMS, "postgres"), "-D", "data", "-k", "", *address], cwd=folder, **user)
    cluster.until("postgres", lambda: subprocess.run([Path(PROGRAMS, "pg_isready"), "-q", *address]).returncode == 0)
    return f"postgresql+psycopg://mlflow@127.0.0.1:{port}/postgres"


@pytest.fixture(scope="module")
def stack():
    with servers() as cluster, pytest.MonkeyPatch.context() as patch:
        password = secrets.token_hex(16)
        clients = cluster.start_s3() | {
            "MLFLOW_TRACKING_USERNAME": "admin",
            "MLFLOW_TRACKING_PASSWORD": password,
        }
        for name, value in clients.items():
            patch.setenv(name, value)
        cluster.env |= clients | {
            "PGPASSWORD": secrets.token_hex(16),
            "MLFLOW_AUTH_ADMIN_PASSWORD": password,
            "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(16),
            "MLFLOW_AUTH_CONFIG_PATH": str(cluster.folder / "auth.ini"),
        }
        database = start_postgres(cluster)
        auth = f"database_uri = {database}\nadmin_username = admin\nauth_cache_ttl_seconds = 600"
        (cluster.folder / "auth.ini").write_text(f"[mlflow]\ndefault_permission = NO_PERMISSIONS\n{auth}\n")
        cluster.start_head()
        cluster.start_mlflow(
            f"--app-name basic-auth --backend-store-uri {database} --artifacts-destination {BUCKET}/mlflow"
        )
        yield cluster


@pytest.fixture(scope="module")
def client(stack):
    return MlflowClient(stack.tracking_uri, stack.tracking_uri)


def upload(path, rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=20)
    s3(path).write(file.getvalue())


COURSE = (
    f"input={BUCKET}/photos",
    f"checkpoints={BUCKET}/checkpoints",
    "name=photos",
    "batch_size=8",
    "previews=false",
)


def training_waits_for_a_node_that_comes_later(stack, client):
    upload("photos/a.parquet", [{"image": png(crop(index))} for index in range(40)])
    waiting = ("autoscale=true", "workers=2", "device=cpu", "worker_cores=1")
    stack.submit("train", "train", *COURSE, *waiting, "steps=2", "network.preset=tiny", "sde.kind=edm")
    stack.until("train", lambda: "Training: starting workers" in stack.log("train"))
    stack.start_node()
    assert "on 2 workers" in stack.succeeded("train")
    assert client.get_model_version_by_alias("photos", "champion").version == "1"


def retraining_outlasts_a_killed_node_and_promotes_a_better_challenger(stack, client):
    upload("photos/b.parquet", [{"image": png(crop(index))} for index in range(40, 80)])
    with_keys = f"s3://scorepipe:{stack.env['AWS_SECRET_ACCESS_KEY']}@scorepipe/photos"
    stack.submit(
        "retrain", "retrain", *COURSE, f"input={with_keys}", "holdout=0.25", "steps=150", "checkpoint_every=10"
    )

    def saved():
        return any((run / "step-10" / "checkpoint.json").exists() for run in s3("checkpoints").children())

    stack.until("retrain", saved)
    stack.kill("node")
    log = stack.succeeded("retrain")
    assert "Going on with 1 worker" in log
    assert "Promoted" in log
    assert client.get_registered_model("photos").aliases == {"champion": "2", "previous": "1"}


def stored_rows():
    parts = [part for part in s3("restored/results").children() if part.is_file()]
    return [row for part in parts for row in pq.read_table(pa.py_buffer(part.read())).to_pylist()]


RESTORE = (f"input={BUCKET}/measurements", f"output={BUCKET}/restored", "model=models:/photos@champion")
SLOW = ("solver.kind=dps", "solver.steps=150", "batch_size=4")


def a_restoration_keeps_its_model_while_the_alias_moves_and_outlasts_a_killed_node(stack, client):
    stack.start_node()
    upload("measurements/a.parquet", [noisy_row(index, index) for index in range(48)])
    stack.submit("restore", "restore", *RESTORE, *SLOW)
    stack.until("restore", stored_rows)
    client.set_registered_model_alias("photos", "champion", "1")
    stack.kill("node")
    assert "Going on with 1 worker" in stack.succeeded("restore")
    rows = sorted((row["id"], row["status"], row["model"]) for row in stored_rows())
    assert rows == [(index, "ok", "models:/photos/2") for index in range(48)]
    assert json.loads(s3("restored/summary.json").read())["counts"]["ok"] == 48


def no_secret_is_in_a_log_or_a_stored_file(stack, client):
    root = s3("")
    files = root.filesystem.get_file_info(pa.fs.FileSelector(root.path, recursive=True))
    texts = [Location(root.filesystem, each.path).read() for each in files if each.is_file]
    assert any(b"loader_module" in text for text in texts), "MLflow's artifacts are not on S3"
    lines = [line for name in ("train", "retrain", "restore") for line in stack.log(name).splitlines()]
    # Ray repeats the command, and that of retrain holds a key.
    texts += [line.encode() for line in lines if not line.startswith("Running entrypoint")]
    texts += [
        repr(run).encode() for run in client.search_runs([client.get_experiment_by_name("scorepipe").experiment_id])
    ]
    assert [name for name in SECRETS if any(stack.env[name].encode() in text for text in texts)] == []


def lost_storage_stops_a_job_with_one_message(stack):
    upload("measurements/b.parquet", [noisy_row(index, index) for index in range(48, 200)])
    stack.submit("lost", "restore", *RESTORE, *SLOW)
    stack.until("lost", lambda: "Restoring: " in stack.log("lost"))
    stack.kill("s3")
    code, log = stack.finish("lost")
    assert code == 1
    assert "fix the storage, and run the job again" in log
    assert "Traceback" not in log


def test_jobs_on_real_servers_outlast_their_faults(stack, client):
    """Each step begins where the one before ended."""
    training_waits_for_a_node_that_comes_later(stack, client)
    retraining_outlasts_a_killed_node_and_promotes_a_better_challenger(stack, client)
    a_restoration_keeps_its_model_while_the_alias_moves_and_outlasts_a_killed_node(stack, client)
    no_secret_is_in_a_log_or_a_stored_file(stack, client)
    lost_storage_stops_a_job_with_one_message(stack)
