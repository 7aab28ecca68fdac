import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_short_demo_beats_its_measurements_and_prints_nothing_of_ray_or_mlflow(tmp_path, monkeypatch):
    monkeypatch.delenv("SCOREPIPE_HOME")
    command = [Path(sys.executable).with_name("scorepipe"), "demo", "steps=150"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    ours = ("1. ", "2. ", "3. ", "Run demo-", "Checking images: ", "Training: ", "Degrading: ", "Restoring: ")
    assert [line for line in done.stderr.splitlines() if not line.startswith(ours)] == []
    starts = [line for line in done.stderr.splitlines() if "starting workers" in line]
    assert len(starts) == len(set(starts))
    assert "raylet" not in done.stdout
    assert Path(done.stdout.splitlines()[-1].removeprefix("Report: ")).is_file()
    assert sorted(each.name for each in tmp_path.iterdir()) == [".scorepipe", "scorepipe-demo"]

    groups = json.loads((tmp_path / "scorepipe-demo" / "restored" / "summary.json").read_text())["groups"]
    gains = {group["name"]: group["values"]["psnr"] - group["values"]["measurement_psnr"] for group in groups}
    assert len(gains) == 4
    assert min(gains.values()) > 0
    assert gains["identity; gaussian (sigma 0.1)"] >= 3
