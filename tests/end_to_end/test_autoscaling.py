"""Jobs that begin with only the head up, as under KubeRay, and get their GPU nodes later."""

import subprocess

import pytest

from tests.servers import servers
from tests.support import crop, noisy_row, png, results, write_rows

pytestmark = pytest.mark.slow
ON_GPUS = ("autoscale=true", "device=cuda", "worker_cores=1")
LOGICAL = "plugins=tests.plugins.logical_gpus"


def test_rays_autoscaler_brings_as_many_gpu_nodes_as_the_plan_has_workers_and_no_more(prior_folder, tmp_path):
    file = write_rows(tmp_path / "in.parquet", [noisy_row(index, index) for index in range(25)])
    (tmp_path / "a.png").write_bytes(png(crop(0)))
    with servers() as cluster:
        cluster.start_autoscaled_head({"CPU": 1, "GPU": 1}, most=4)
        assert cluster.nodes() == 1
        (cluster.folder / "slow").touch()
        # Ray Data asks for more every 10 seconds, so this job keeps its worker busy for longer than that.
        options = [f"model={prior_folder}", "batch_size=1", "plugins=[tests.plugins.logical_gpus,tests.plugins.paced]"]
        cluster.drive("job", "restore", f"input={file}", f"output={tmp_path}/out", *options, *ON_GPUS, "workers=1")
        cluster.succeeded("job")
        assert (len(results(tmp_path / "out")), cluster.nodes()) == (25, 2)

        options = [f"checkpoints={tmp_path}/checkpoints", "name=scaled", "network.preset=tiny", "steps=2", LOGICAL]
        cluster.drive("job", "train", f"input={tmp_path}/a.png", *options, *ON_GPUS, "workers=2")
        assert "2 workers with one GPU" in cluster.succeeded("job")
        assert cluster.nodes() == 3


@pytest.mark.parametrize("job", ["restore", "train"])
def test_a_node_that_comes_later_with_a_disk_of_its_own_refuses_the_job(tmp_path, job):
    (own := tmp_path / "own").mkdir()
    with_own_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs own "$0" && exec "$@"', str(own)]
    if subprocess.run([*with_own_disk, "true"], capture_output=True).returncode:
        pytest.skip("there is no right to mount a disk")
    (tmp_path / "a.png").write_bytes(png(crop(0)))
    key, options = ("output", []) if job == "restore" else ("checkpoints", ["name=never", "network.preset=tiny"])
    with servers() as cluster:
        cluster.start_head()
        cluster.drive(
            "job", job, f"input={tmp_path}/a.png", f"{key}={own}/out", *options, *ON_GPUS, "workers=1", LOGICAL
        )
        cluster.until("job", lambda: "starting workers" in cluster.log("job"))
        cluster.start_node(gpus=1, under=with_own_disk)
        code, log = cluster.finish("job")
        assert code == 2, log
        assert f"{key} is at {own}/out" in log
        assert "does not see. Use storage that all nodes share" in log

        if job == "restore":
            cluster.drive("job", "doctor", f"storage={own}", "device=cpu")
            code, log = cluster.finish("job")
            assert (code, log.count("storage      ok"), log.count("storage      FAILED")) == (2, 1, 1), log
            assert "Remedy: Use storage that all nodes share" in log
