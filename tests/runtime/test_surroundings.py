import io
import re
import sys
from importlib.metadata import version

import pytest

from pipeline.data.storage.location import Location
from pipeline.errors import Refused, Stopped
from pipeline.runtime import console
from pipeline.runtime.cluster.connect import _check_address
from pipeline.runtime.cluster.requirements import NodeRequirements
from pipeline.runtime.cluster.supervisor import whole_message
from pipeline.runtime.console import without_secrets
from pipeline.runtime.tracking.runs import Tracking
from tests.support import ROOT


def test_a_ray_address_where_nothing_answers_is_refused(dead_port):
    with pytest.raises(Refused, match="no Ray answers"):
        _check_address(f"127.0.0.1:{dead_port}")
    with pytest.raises(Refused, match="ray job submit"):
        _check_address(f"http://127.0.0.1:{dead_port}")


def test_an_mlflow_server_that_is_down_is_one_message_without_its_password(dead_port, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{dead_port}")
    with pytest.raises(Stopped, match=f"MLflow at http://127.0.0.1:{dead_port} failed") as caught:
        Tracking().check()
    assert "secret" not in str(caught.value)


def test_a_folder_is_refused_as_a_tracking_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(tmp_path))
    with pytest.raises(Refused, match="sqlite"):
        Tracking()


def test_a_node_names_the_path_or_plugin_that_it_does_not_see(tmp_path):
    here, gone = Location.parse(str(tmp_path), "input"), Location.parse(str(tmp_path / "gone"), "output")
    NodeRequirements({"input": here}, plugins=("json",)).check()
    with pytest.raises(Refused, match=f"output is at {here}, which the node .* does not see"):
        NodeRequirements().with_output("output", here, gone).check()
    with pytest.raises(Refused, match=r'has no module "no\.such"'):
        NodeRequirements(plugins=("json", "no.such")).check()


def test_an_error_keeps_all_of_its_lines_but_not_its_stack_frames():
    text = (
        'Died.\nTraceback (most recent call last):\n  File "a.py", line 1, in f\n    f()\nOSError: no GPU.\nSee this.'
    )
    assert whole_message(RuntimeError(text)) == "RuntimeError: Died.\nOSError: no GPU.\nSee this."


def test_private_parts_of_ray_are_used_in_one_module_and_only_the_tested_minor_version_is_allowed():
    private = re.compile(r"\bray(?:\.\w+)*\._[a-z]|from ray\S* import _")
    assert [file.name for file in (ROOT / "pipeline").rglob("*.py") if private.search(file.read_text())] == [
        "ray_compat.py"
    ]
    major, minor, _ = map(int, version("ray").split("."))
    assert (
        f'>={major}.{minor},<{major}.{minor + 1}"' in re.search(r'"ray\[.*', (ROOT / "pyproject.toml").read_text())[0]
    )


def test_progress_is_plain_lines_with_the_time_left_when_not_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(console, "LINE_SECONDS", -1)
    with console.ProgressBar("Restoring", 100, "images") as progress_bar:
        progress_bar.update(10, skipped=20)
        progress_bar.update(30, skipped=20)
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("Restoring: 50%, 50 of 100 images, ")
    assert last.endswith(" left")


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    with console.ProgressBar("Restoring", 100, "images") as progress_bar:
        progress_bar.update(50)
    assert "50 of 100 images" in sys.stderr.getvalue()
    assert "\x1b[" in sys.stderr.getvalue()


def test_users_text_cannot_steer_the_terminal(capsys):
    console.log("a\x1b[2Jb")
    assert capsys.readouterr().err == "a?[2Jb\n"


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("s3://key:abc/def+g@bucket/x?token=t", "s3://bucket/x"),
        ("postgresql://me:p@ss@host:5432/db", "postgresql://host:5432/db"),
        ("https://token@host/x", "https://host/x"),
        ("http://host:5000/a@b", "http://host:5000/a@b"),
        ("hf://owner/repo@main", "hf://owner/repo@main"),
        ("models:/name@champion", "models:/name@champion"),
    ],
)
def test_credentials_and_nothing_else_are_taken_out_of_uris_and_messages(uri, shown, capsys):
    assert without_secrets(uri) == shown
    console.log(f"403 for url: {uri.partition('?')[0]} (me@example)")
    assert capsys.readouterr().err == f"403 for url: {shown} (me@example)\n"
