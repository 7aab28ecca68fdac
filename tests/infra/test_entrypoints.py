"""Every job that a file of infra/ or its page starts, with --dry-run."""

import re
import shlex
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

from pipeline.cli import main
from pipeline.configuration import read_arguments
from tests.infra.files import COMPOSE, CRON_LINE, INFRA, RESTORE_CRON_LINE, objects
from tests.support import ROOT

PAGE = (ROOT / "docs" / "deployment.md").read_text().replace("\\\n", " ")
ENTRYPOINTS = {name: job["spec"]["entrypoint"] for name, job in objects("RayJob").items()} | {
    "crontab": CRON_LINE.partition(" -- ")[2],
    "crontab, restore": RESTORE_CRON_LINE.partition(" -- ")[2],
    "page": re.search(r"python jobs/.*", PAGE)[0],
}
DRY_RUN = ["input=docs", "--dry-run"]
"""A dry run looks for its input, and the buckets are made up."""


@pytest.mark.parametrize("name", ENTRYPOINTS)
def test_entrypoint_passes_a_dry_run(name, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    program, script, *arguments = shlex.split(ENTRYPOINTS[name])
    assert (program, Path(script).is_file()) == ("python", True)
    assert read_arguments(arguments)["input"].startswith("s3://")
    assert main([Path(script).stem, *arguments, *DRY_RUN]) == 0, capsys.readouterr().err
    assert re.search(r"^# Resources: ", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in ENTRYPOINTS if "crontab" in name or "retrain" in name])
def test_a_schedule_does_not_read_unchanged_files(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert read_arguments(shlex.split(ENTRYPOINTS[name])[2:])["recheck"] == "false"


def test_the_cron_lines_job_runs_as_a_script_in_the_compose_head_and_under_a_lock():
    _, *arguments = shlex.split(ENTRYPOINTS["crontab"])
    done = subprocess.run([sys.executable, *arguments, *DRY_RUN], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "holdout: " in done.stdout
    assert re.match(rf"(\S+ ){{5}}flock --nonblock \S+ docker exec {COMPOSE['name']}-ray-head-1 ", CRON_LINE)
    assert "ray-head" in COMPOSE["services"]


def test_every_file_that_is_named_exists_and_reaches_the_image():
    kept = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    texts = [path.read_text() for path in (INFRA / "compose.yaml", INFRA / "crontab", *INFRA.glob("kubernetes/*"))]
    named = set(re.findall(r"configs/\S+\.yaml|(?:jobs|infra)/\S+\.(?:py|ini)", " ".join(texts)))
    assert {"jobs/train.py", "infra/stop_drivers.py", "infra/mlflow-auth.ini"} <= named
    for name in named:
        assert (ROOT / name).is_file()
        assert any(fnmatch(name, pattern) or name.startswith(f"{pattern}/") for pattern in kept), name
