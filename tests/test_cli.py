import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import pipeline
from pipeline.cli import EXAMPLES, JOBS, main
from tests.support import ROOT

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))


def test_each_job_has_a_script_a_config_and_a_python_function():
    assert {file.stem for file in (ROOT / "jobs").glob("*.py")} == JOBS.keys()
    assert {file.stem.split("-")[0] for file in CONFIGS} == JOBS.keys()
    assert all(callable(getattr(pipeline, job)) for job in JOBS)


def with_inputs(settings):
    """Makes what a job reads in the working directory. For a URI, it gives the arguments that name a folder instead."""
    places = {key: each for key, each in settings.items() if key in ("input", "training", "holdout", "validation")}
    places = {key: each for key, each in places.items() if isinstance(each, str)}
    local = {key: each.replace("://", "-").lstrip("/~") for key, each in places.items()}
    for folder in local.values():
        Path(folder).mkdir(parents=True, exist_ok=True)
    return [f"{key}={each}" for key, each in local.items()]


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.name)
def test_a_ready_config_loads_and_its_dry_run_can_be_loaded_again(file, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = file.stem.split("-")[0]
    inputs = with_inputs(yaml.safe_load(file.read_text())) + ["output=."] * (job == "verify")
    before = sorted(tmp_path.rglob("*"))
    assert main([job, str(file), *inputs, "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "# Resources: " in printed
    assert yaml.safe_load(printed).keys() >= yaml.safe_load(file.read_text()).keys()
    assert sorted(tmp_path.rglob("*")) == before
    (tmp_path / "again.yaml").write_text(printed)
    assert main([job, "--dry-run", "again.yaml"]) == 0
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize(
    ("settings", "missing"),
    [
        ("restore input=absent output=out", "input"),
        ("restore input=scans/*.tif output=out", "input"),
        ("restore input=scans/*.png output=out masks=absent", "masks"),
        ("restore input=scans output=out overrides=absent.csv", "overrides"),
        ("train input=absent name=a", "input"),
        ("verify output=absent", "output"),
    ],
)
def test_a_dry_run_refuses_an_input_that_does_not_exist(settings, missing, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans").mkdir(), (tmp_path / "scans/a.png").touch()
    assert main([*settings.split(), "--dry-run"]) == 2
    assert capsys.readouterr().err.startswith(f"error: {missing} {tmp_path}")


@pytest.mark.parametrize("job", JOBS)
def test_help_lists_every_key(job, capsys):
    assert main([job, "--help"]) == 0
    printed = capsys.readouterr().out
    assert all(key in printed for key in getattr(pipeline, f"{job.title()}Config").model_fields)


def test_credentials_in_a_uri_are_never_printed(capsys):
    assert main(["export", "model=m", "output=s3://key:secret@bucket/prior?token=secret", "--dry-run"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["output"] == "s3://bucket/prior"


def test_the_list_of_jobs_needs_no_heavy_import():
    code = "import sys, pipeline.cli; pipeline.cli.main(['--help']); assert not {'torch', 'ray'} & set(sys.modules)"
    assert "restore" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("job", JOBS)
def test_help_starts_with_an_example_that_is_valid_and_requires_only_what_the_job_does(
    job, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with_inputs(dict(each.split("=") for each in EXAMPLES[job].split()))
    (tmp_path / "restored").mkdir()
    assert main([job, "--help"]) == 0
    printed = capsys.readouterr().out
    assert printed.splitlines()[2] == f"  scorepipe {job} {EXAMPLES[job]}"
    assert main([job, *EXAMPLES[job].split(), "--dry-run"]) == 0
    fields = getattr(pipeline, f"{job.title()}Config").model_fields
    keys = re.findall(r"^  ([\w.]+)(?:  \((.*)\))?$", printed, re.MULTILINE)
    assert len(keys) == len(dict(keys))
    assert {key for key, label in keys if label == "required"} == {key for key in fields if fields[key].is_required()}
