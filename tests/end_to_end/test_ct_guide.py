"""The CT guide, as it is printed but for its training: on a small phantom, with a prior of no training at all."""

import json
import re
import shlex

import numpy as np
import pyarrow.parquet as pq
import pydicom
import pytest
from skimage import data, transform

from pipeline import TrainConfig
from pipeline.cli import main
from pipeline.configuration import build_config, read_arguments
from pipeline.networks.architectures.presets import PRESETS
from pipeline.networks.prior import Prior, PriorConfig
from tests.support import ROOT, results


def write_series(folder):
    folder.mkdir()
    phantom = transform.resize(data.shepp_logan_phantom(), (128, 128))
    for index in range(28):
        image = transform.rotate(phantom, 3 * index)
        scan = pydicom.Dataset()
        scan.SOPClassUID, scan.RescaleSlope, scan.RescaleIntercept = pydicom.uid.CTImageStorage, 1, -1000
        scan.set_pixel_data(np.uint16(3000 * image), "MONOCHROME2", 12)
        scan.save_as(folder / f"{index:02}.dcm", enforce_file_format=True)


def save_untrained(arguments):
    """Ray takes a minute to start, so the command's settings are only checked. Other tests train on such files."""
    settings = build_config(TrainConfig, read_arguments(arguments))
    network = PRESETS["patch"].model_copy(update={"widths": settings.network.widths})
    keys = {"channels": 1, "size": (settings.size,) * 2, "patches": settings.patches, "range": settings.range}
    card = PriorConfig(network=network, sde=settings.sde, prediction=settings.prediction, **keys)
    Prior(card, card.build()).save("prior")


@pytest.mark.usefixtures("inline")
def test_the_guide_leads_from_dicom_to_hounsfield_units_with_bounds_that_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_series(tmp_path / "ct-head")
    names, guide = {}, (ROOT / "docs/ct.md").read_text().partition("## Against other methods")[0]
    for language, text in re.findall(r"```(\w+)\n(.*?)```", guide, re.DOTALL):
        if language == "python":
            exec(text, names)
            continue
        _, job, *arguments = shlex.split(text.replace("\\\n", " ").replace("models:/ct@champion", "prior"))
        if job == "train":
            save_untrained(arguments)
        else:
            assert main([job, *arguments, "solver.steps=2"]) == 0
    assert len(list((tmp_path / "slices").iterdir())) == 15
    rows = list(results("reconstructed").values())
    assert len(rows) == 4
    for row in rows:
        assert row["psnr"] > json.loads(row["details"])["measurement_psnr"]
        assert np.quantile(row["x"], 0.25) == pytest.approx(-1000, abs=30)
    truths = {row["id"]: np.array(row["truth"]) for row in pq.read_table("sinograms.parquet").to_pylist()}
    within = [(row["lower"] <= truths[row["id"]]) & (truths[row["id"]] <= row["upper"]) for row in rows]
    assert np.mean(within) == pytest.approx(0.9, abs=0.02)
