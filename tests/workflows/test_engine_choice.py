"""`engine=auto` works in the calling process until the work turns out to be long."""

import json
import logging
import os
import subprocess
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch

import pipeline
from pipeline.data.datasets.sources import find_images
from pipeline.data.storage.lease import leased
from pipeline.data.storage.location import Location
from pipeline.inference.engine.batching import Batching, ReaderContext, row_key
from pipeline.inference.engine.pool_job import PoolJob
from pipeline.runtime.cluster.connect import Cluster
from pipeline.runtime.tracking.runs import Tracking
from pipeline.workflows.common.config import BatchConfig
from tests.support import crop, noisy_row, png, results, write_rows

JOB = """
import sys, pipeline.cli, pipeline.inference.engine.inline_pool as inline
{}
code = pipeline.cli.main(sys.argv[1:])
print("imported:", *sorted({{"mlflow", "ray.data"}} & set(sys.modules)))
sys.exit(code)
"""


@pytest.fixture
def arguments(tmp_path, prior_folder):
    file = write_rows(tmp_path / "in.parquet", [noisy_row(index, index) for index in range(6)])
    return {"input": file, "output": tmp_path / "out", "model": prior_folder, "batch_size": 2}


def imports(arguments, prepare=""):
    command = [
        sys.executable,
        "-c",
        JOB.format(prepare),
        "restore",
        *(f"{key}={each}" for key, each in arguments.items()),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.rpartition("imported:")[2].split()


def test_a_small_job_starts_no_ray_and_a_rerun_with_nothing_to_do_does_not_even_import_mlflow(arguments):
    assert imports(arguments) == ["mlflow"]
    assert imports(arguments) == []
    assert len(results(arguments["output"])) == 6


@pytest.mark.slow
def test_long_work_moves_to_ray_which_does_each_remaining_row_once(arguments):
    # From the first finished batch on, any work that is left counts as long.
    prepare = "import pipeline.inference.engine.pool_job as job; add = job.PoolJob.add\n"
    prepare += "job.PoolJob.add = lambda *a: add(*a) or vars(inline).update(TRIAL_SECONDS=0, MOST_SECONDS_LEFT=0)"
    assert imports(arguments, prepare) == ["mlflow", "ray.data"]
    summary = json.loads((arguments["output"] / "summary.json").read_text())
    assert (sum(summary["rows_by_worker"]), len(summary["rows_by_worker"]) > 1) == (6, True)
    assert [row["status"] for row in results(arguments["output"]).values()] == ["ok"] * 6


@pytest.mark.parametrize(
    ("settings", "engine"),
    [({}, "auto"), ({"workers": 1}, "auto"), ({"workers": 2}, "ray"), ({"plugins": ["json"]}, "ray")],
)
def test_several_workers_and_plugins_go_to_ray_at_once(settings, engine):
    assert BatchConfig(**settings).chosen_engine() == engine


def test_inline_refuses_several_workers():
    with pytest.raises(ValueError, match="engine is inline"):
        BatchConfig(engine="inline", workers=2)


@pytest.mark.parametrize("crash", ["of the job", "of a worker"])
def test_after_a_crash_a_job_goes_to_ray_where_a_row_cannot_end_it(arguments, monkeypatch, crash):
    class OnRay(Exception):
        pass

    def start_ray(cluster):
        raise OnRay

    if crash == "of the job":
        with leased(Location.parse(str(arguments["output"]), "output"), "output", print) as lease:
            claim = lease.claim
        claim.write(b"")
    else:
        with monkeypatch.context() as patch:
            patch.setattr("pipeline.inference.engine.inline_pool._InlineSupervision.attempt", lambda *_: nullcontext(2))
            assert pipeline.restore(pipeline.RestoreConfig(**arguments, engine="inline")).failed == 6
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr(Cluster, "start_ray", start_ray)
    with pytest.raises(OnRay):
        pipeline.restore(pipeline.RestoreConfig(**arguments))


def test_a_rerun_logs_to_mlflow_what_the_run_before_could_not(arguments, monkeypatch):
    config = pipeline.RestoreConfig(**arguments, engine="inline")
    with monkeypatch.context() as patch:
        patch.setattr(
            "pipeline.runtime.tracking.runs.Run.log_results", lambda *_: os.stat(arguments["output"] / "none")
        )
        with pytest.raises(FileNotFoundError):
            pipeline.restore(config)
    assert pipeline.restore(config).skipped == 6
    run = json.loads((arguments["output"] / "_scorepipe.json").read_text())["mlflow_run"]
    assert Tracking().client.get_run(run).data.metrics["ok"] == 6


def test_rows_that_share_an_id_have_keys_of_their_own_so_none_is_lost_when_a_pool_is_replaced(tmp_path):
    for name in "ab":
        write_rows(tmp_path / f"{name}.parquet", [{"id": index, "image": png(crop(index))} for index in range(3)])
    source = find_images(Location.parse(str(tmp_path), "input"))
    (rows,) = Batching(9, 10**9).pictures(source.root, source.chunks, False, ReaderContext(None, lambda _: None))
    assert (len({row.id for row in rows}), len(set(map(row_key, rows)))) == (3, 6)


def test_the_callers_torch_settings_change_no_result(arguments, tmp_path):
    pipeline.restore(pipeline.RestoreConfig(**arguments, engine="inline"))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            pipeline.restore(pipeline.RestoreConfig(**arguments | {"output": tmp_path / "again"}, engine="inline"))
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    first, again = results(arguments["output"]), results(tmp_path / "again")
    assert [row["image"] for row in again.values()] == [row["image"] for row in first.values()]


def test_a_job_leaves_the_callers_logging_warnings_and_threads_alone(arguments, monkeypatch, caplog):
    add, threads = PoolJob.add, torch.get_num_threads()

    def noisy_add(*given):
        logging.getLogger("mine").warning("logged during the job")
        warnings.warn("warned during the job", stacklevel=1)
        add(*given)

    monkeypatch.setattr(PoolJob, "add", noisy_add)
    torch.set_num_threads(3)
    with pytest.warns(UserWarning, match="warned during the job"):
        pipeline.restore(pipeline.RestoreConfig(**arguments, engine="inline"))
    after = torch.get_num_threads()
    torch.set_num_threads(threads)
    assert ("logged during the job" in caplog.text, after) == (True, 3)
