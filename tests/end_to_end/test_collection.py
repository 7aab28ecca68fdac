"""docs/collections.md, followed in order."""

import shlex
import subprocess

import pytest

from pipeline.cli import main
from tests.support import code_blocks
from tests.workflows.archives import archive, listed, redone, written


def follow(heading, *more):
    for language, text in code_blocks("collections.md", heading):
        if language == "csv":
            with open("overrides.csv", "w") as file:
                file.write(text)
        else:
            program, *arguments = shlex.split(text)
            assert (program, main([*arguments, *more])) == ("scorepipe", 0)


@pytest.mark.parametrize("engine", ["inline", pytest.param("cluster", marks=pytest.mark.slow)])
def test_a_collection_goes_from_trial_to_delivery(engine, request, tmp_path, monkeypatch, capsys):
    request.getfixturevalue(engine)
    monkeypatch.chdir(tmp_path)
    corrected = {"box1/0001.tif", "box1/0003.tif", "box2/a proof.jpg"}
    scans, output = archive(tmp_path / "scans", *corrected, "box2/0001.tif"), tmp_path / "restored"
    follow("Compare settings", "limit=2"), follow("Restore")
    before = written(output)
    follow("Correct")
    assert redone(output, before) == corrected
    before = written(output)
    archive(scans.rename("vault"), "box3/new.png")
    follow("Every night"), follow("Verify")
    assert redone(output, before) == {"box3/new.png"}
    assert "All is intact: 5 copies and 5 originals." in capsys.readouterr().out
    assert [row["overrides"] for row in listed(output / "files.csv")] == [
        "strength=0.5",
        "strength=2.0",
        "",
        "repair=none",
        "",
    ]
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=output, check=True)
