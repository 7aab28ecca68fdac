import re
import subprocess
import sys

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


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.name)
def test_a_ready_config_loads_and_its_dry_run_can_be_loaded_again(file, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = file.stem.split("-")[0]
    assert main([job, str(file), "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "# Resources: " in printed
    assert yaml.safe_load(printed).keys() >= yaml.safe_load(file.read_text()).keys()
    assert not list(tmp_path.iterdir())
    (tmp_path / "again.yaml").write_text(printed)
    assert main([job, "--dry-run", "again.yaml"]) == 0
    assert capsys.readouterr().out == printed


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
def test_help_starts_with_an_example_that_is_valid_and_requires_only_what_the_job_does(job, capsys):
    assert main([job, "--help"]) == 0
    printed = capsys.readouterr().out
    assert printed.splitlines()[2] == f"  scorepipe {job} {EXAMPLES[job]}"
    assert main([job, *EXAMPLES[job].split(), "--dry-run"]) == 0
    fields = getattr(pipeline, f"{job.title()}Config").model_fields
    keys = re.findall(r"^  ([\w.]+)(?:  \((.*)\))?$", printed, re.MULTILINE)
    assert len(keys) == len(dict(keys))
    assert {key for key, label in keys if label == "required"} == {key for key in fields if fields[key].is_required()}
