"""docs/plugins.md as it is printed, and what a plugin's kinds may and may not do."""

import importlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch

import pipeline
from pipeline.cli import main
from pipeline.diffusion.sde import VP
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse.estimators import Estimator
from pipeline.inverse.noise import Noise
from pipeline.inverse.solvers import Auto, Solver
from pipeline.networks.architectures import CustomArchitecture
from pipeline.networks.prior import Prior, PriorConfig, try_network
from pipeline.workflows.train.recipe import conflicting_keys
from tests.support import ROOT, code_blocks, crop, png, results, small_prior

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture(autouse=True)
def _in_a_folder_with_photos(tmp_path, monkeypatch):
    """Kinds that a test defines are forgotten after it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("photos").mkdir()
    for index in range(2):
        Path(f"photos/{index}.png").write_bytes(png(crop(index + 3, 24, 24)))
    before = [(family.kinds, set(family.kinds)) for family in (Solver, Noise, Estimator, CustomArchitecture)]
    yield
    for kinds, known in before:
        for kind in kinds.keys() - known:
            del kinds[kind]
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def run(arguments):
    """`train` gets a Ray of its own, since the workers of the shared one began in another working directory."""
    if arguments[0] != "train":
        return main(arguments)
    return subprocess.run([sys.executable, ROOT / "jobs" / "train.py", *arguments[1:]], check=False).returncode


def follow(heading, commands=True):
    names = {}
    for language, text in code_blocks("plugins.md", heading):
        if module := re.match(r"# (\w+\.py)\n", text):
            Path(module[1]).write_text(text)
            importlib.invalidate_caches()
        elif language == "python":
            exec(text, names)
        elif commands:
            for line in text.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line)
                assert (program, run(arguments)) == ("scorepipe", 0)
    return names


def gains_and_details(output):
    rows = [(row["psnr"], json.loads(row["details"])) for row in results(output).values()]
    return [psnr - details["measurement_psnr"] for psnr, details in rows], rows[0][1]


def test_a_job_runs_the_manuals_solver_and_records_its_keys():
    follow("A solver")
    gains, details = gains_and_details("filled")
    assert min(gains) > 6
    assert [details["solver"][key] for key in ("kind", "steps", "last_sigma")] == ["pnp", 15, 0.05]


def test_jobs_add_and_remove_the_manuals_noise_and_it_refuses_a_strength_that_it_cannot_take():
    follow("A noise model")
    gains, details = gains_and_details("despeckled")
    assert min(gains) > 1
    assert details["noise"] == {"kind": "speckle", "fraction": 0.2}
    assert main(["restore", "input=speckled", "output=stronger", "plugins=[speckle]", "strength=2"]) == 2


def test_the_manuals_estimator_finds_dead_pixels_in_an_array_and_in_a_files_picture():
    names = follow("An estimator")
    assert np.abs(names["restored"] - names["x"]).max() < 0.3 * names["x"][:, 3::7, 2::9].max()
    context = WorkerContext(pipeline.load_prior("builtin:photo"), torch.device("cpu"), lambda fraction: None)
    restorer = ImageRestorer(Auto(), None, None, {}, 1, 1, None, 0, (Estimator.parse("dead_pixels"),))
    restored = restorer("a", np.rint(255 * names["y"]).astype(np.uint8), None, context)
    assert list(restored.details["confidence"]) == ["dead_pixels", "noise"]
    assert np.abs(restored.pixels / 255 - names["x"]).max() < 0.3 * names["x"][:, 3::7, 2::9].max()


def test_restore_takes_estimators_and_a_label_and_records_them():
    follow("An estimator")
    small_prior(classes=("cat", "dog")).save("pets")
    Path("photos/0.png").write_bytes(png(crop(3, 24, 24) * (np.arange(24) != 5)))
    job = ["restore", "input=photos", "model=pets", "plugins=[dead_pixels]", "solver.steps=1", "output=out"]
    assert main([*job, "label=cow"]) == 2
    assert main([*job, "label=dog", "estimators=[dead_pixels]"]) == 0
    details = json.loads(results("out")["0.png"]["details"])
    assert (details["label"], details["operator"]["kind"]) == ("dog", "mask")
    assert main([*job, "label=dog"]) == main([*job, "label=cat", "estimators=[dead_pixels]"]) == 2
    assert main([*job, "label=dog", "estimators=[{kind: dead_pixels}]"]) == 0
    assert main(["degrade", "input=photos", "output=rows"]) == 0
    assert main(["restore", "input=rows", "output=from-rows", "model=pets", "label=dog"]) == 0
    assert json.loads(results("from-rows")["0.png"]["details"])["label"] == "dog"


def test_export_takes_a_plugins_network():
    follow("A network", commands=False)
    card = card_of(importlib.import_module("plain_network").Plain(width=4))
    Prior(card, card.build()).save("stored")
    del CustomArchitecture.kinds["plain"], sys.modules["plain_network"]
    assert main(["export", "model=stored", "output=copy", "plugins=[plain_network]"]) == 0
    assert pipeline.load_prior("copy").digest() == pipeline.load_prior("stored").digest()


@pytest.mark.slow
def test_the_manuals_network_trains_and_loads():
    follow("A network")
    assert [row["status"] for row in results("drawn").values()] == ["ok", "ok"]
    prior, x = pipeline.load_prior("models:/plain@champion"), 2 * torch.tensor(crop(3))[None] - 1
    assert prior.card.network.model_dump() == {"kind": "plain", "width": 16}
    noisy = x + 0.5 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    assert (prior(noisy, torch.tensor([0.5])) - x).norm() < 0.8 * (noisy - x).norm()


def test_a_plugins_network_is_trained_further_only_as_it_is():
    follow("A network", commands=False)
    card = card_of(importlib.import_module("plain_network").Plain(width=4))
    for network, conflicts in (
        ({}, []),
        ({"network": {"kind": "plain", "width": 4}}, []),
        ({"network": "plain"}, ["network"]),
        ({"network": {"preset": "tiny"}}, ["network"]),
    ):
        assert conflicting_keys(pipeline.TrainConfig(input="photos", name="a", **network), card) == conflicts


def card_of(network):
    return PriorConfig(network=network, sde=VP(), prediction="edm", channels=3, size=(8, 8))


def test_a_stored_network_is_loaded_only_once_its_plugin_is_imported():
    follow("A network", commands=False)
    card = card_of(importlib.import_module("plain_network").Plain(width=4))
    (prior := Prior(card, card.build())).save("stored")
    assert pipeline.load_prior("stored").digest() == prior.digest()
    del CustomArchitecture.kinds["plain"], sys.modules["plain_network"]
    with pytest.raises(pipeline.Refused, match=r'"plain" is unknown.*plugins'):
        pipeline.load_prior("stored")
    assert "plain_network" not in sys.modules


def test_a_network_that_could_not_be_loaded_again_is_refused_before_it_is_trained():
    class Normalised(CustomArchitecture):
        kind: Literal["normalised"] = "normalised"

        def build(self, data):
            return torch.nn.BatchNorm2d(data.channels)

    with pytest.raises(pipeline.Refused, match="num_batches_tracked"):
        try_network(card_of(Normalised()))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("network.kind=plain network.widht=3", "Did you mean network.width?"),
        ("network.kind=plain network.preset=tiny", "network.preset is not a setting"),
        ("network.kind=unet", "set network.preset"),
        ("network.preset=tinny", 'network.preset is "tinny"'),
        ("network=tiny", "such as network.preset"),
    ],
)
def test_a_networks_wrong_key_is_explained(keys, message, capsys):
    follow("A network", commands=False)
    assert main(["train", "input=photos", "name=a", "plugins=[plain_network]", *keys.split(), "--dry-run"]) == 2
    assert message in " ".join(capsys.readouterr().err.split())


def test_a_built_in_kind_cannot_be_taken_over():
    with pytest.raises(TypeError, match='"dps" is taken'):

        class Other(Solver):
            kind: Literal["dps"] = "dps"

    class Variant(Auto):
        pass

    assert type(Solver.parse("auto")) is Auto
