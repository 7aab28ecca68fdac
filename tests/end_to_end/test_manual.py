"""The manual's examples, run as they are printed."""

import shlex

import numpy as np
import pytest
from PIL import Image

from pipeline.cli import main
from tests.support import code_blocks, results

pytestmark = pytest.mark.usefixtures("hub_prior")


def follow(page, heading):
    names = {}
    for language, text in code_blocks(page, heading):
        if language == "python":
            assert "pipeline" not in text
            exec(text, names)
        else:
            program, *arguments = shlex.split(text.replace("\\\n", " "))
            assert (program, main(arguments)) == ("scorepipe", 0)
    return names


@pytest.mark.usefixtures("inline")
def test_measurements_from_plain_pyarrow_are_restored_with_the_hub_prior_and_duckdb_reads_them(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    names = follow("guide.md", "Your own measurements")
    assert "chelsea: " in capsys.readouterr().out
    for row in names["rows"]:
        restored = np.asarray(Image.open(f"{row['id']}.png")).transpose(2, 0, 1).ravel() / 255
        assert -10 * np.log10(np.mean((restored - row["truth"]) ** 2)) > 22


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_the_mri_example_runs_on_two_workers_and_beats_zero_filling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = follow("operators.md", "MRI from end to end")
    assert '"rows_by_worker":[2,2]' in "".join((tmp_path / "scans" / "summary.json").read_text().split())
    for row in names["rows"]:
        real, imaginary = row["y"].reshape(2, 32, 32)
        zero_filled = np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(real + 1j * imaginary), norm="ortho")).real
        scan = names["scans"][row["id"]]
        assert scan.shape == (1, 32, 32)
        assert np.linalg.norm(scan.ravel() - row["x"]) < 0.8 * np.linalg.norm(zero_filled.ravel() - row["x"])
    assert all(row["image"] is None for row in results("scans").values())
