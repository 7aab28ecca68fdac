"""Each of the doctor's checks fails where it should, with a remedy. Whole clusters are in tests/end_to_end."""

import pytest
import torch

import pipeline
from pipeline.diagnostics import examiner
from pipeline.diagnostics.checks import Check, table
from pipeline.diagnostics.examiner import Examiner, check_driver, installed_versions
from pipeline.diagnostics.trial import restored_images, training_losses
from pipeline.training import muon

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("installed", "cuda", "remedy"),
    [
        ("580.65.06", "13.0", None),
        ("570.1", "12.8", None),
        ("570.1", "13.0", "Upgrade the driver to 580"),
        (None, "13.0", "/usr/local/nvidia/lib64"),
        ("580.65.06", None, "CUDA build"),
    ],
)
def test_a_driver_must_be_new_enough_for_torchs_cuda(installed, cuda, remedy):
    check = check_driver(installed, cuda)
    assert remedy in check.remedy if remedy else not check.failed


def test_a_library_of_another_version_is_named():
    assert not Examiner().versions(installed_versions()).failed
    check = Examiner().versions(installed_versions() | {"numpy": "1.0"})
    assert check.failed
    assert check.found.startswith("numpy is 2.")


def test_a_node_that_computes_wrongly_fails_the_trials(monkeypatch):
    losses, images = training_losses(CPU, torch.float32), restored_images(CPU, torch.float32)
    assert [Examiner().training(losses).failed, Examiner().restoration(images).failed] == [False, False]
    monkeypatch.setattr(muon, "orthogonalised", torch.zeros_like)
    monkeypatch.setattr(examiner, "restored_images", lambda *_: images + 1 / 255)
    assert [Examiner().training(losses).failed, Examiner().restoration(images).failed] == [True, True]


def test_the_table_gives_every_line_of_a_fault_and_its_remedy():
    checks = [Check("GPU", "First line.\nSecond line.", "Do this.", "a"), Check("versions", "Fine.", None, "node b")]
    assert table(checks) == [
        "Where   Check     Result  Found",
        "a       GPU       FAILED  First line.",
        "                          Second line.",
        "                          Remedy: Do this.",
        "node b  versions  ok      Fine.",
    ]


def test_one_machine_passes_but_for_a_file_as_storage_and_a_dead_mlflow(cluster, tmp_path, monkeypatch, dead_port):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{dead_port}")
    summary = pipeline.doctor(pipeline.DoctorConfig(storage=[tmp_path / "new", tmp_path / "file"]))
    assert [(check.name, check.failed) for check in summary.checks] == [
        *((name, True) for name in ("storage", "MLflow")),
        *((name, False) for name in ("versions", "storage", "compiler", "training", "restoration", "all-reduce")),
    ]
    assert (summary.exit_code, "secret" in str(summary)) == (2, False)
    assert [each.name for each in tmp_path.iterdir()] == ["file"]
