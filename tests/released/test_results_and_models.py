"""The released commit's results are still reached, and a model that it registered still loads through MLflow."""

import json
import shutil
from pathlib import Path

import mlflow
import numpy as np

from tests.released.golden import from_a_folder, from_python

STORED = Path(__file__).parent / "format-1"


def test_restorations_are_those_of_the_released_commit(inline, tmp_path):
    found = dict(from_python()) | dict(from_a_folder(tmp_path))
    with np.load(STORED / "golden.npz") as golden:
        assert found.keys() == set(golden)
        assert {name for name in golden if np.abs(found[name].astype(int) - golden[name]).max() > 1} == set()


def test_a_model_that_the_released_commit_registered_loads_through_pyfunc(tmp_path):
    """`registered` holds the files that MLflow kept beside those of `prior`."""
    for part in ("prior", "registered"):
        shutil.copytree(STORED / part, tmp_path, dirs_exist_ok=True)
    model, expected = mlflow.pyfunc.load_model(str(tmp_path)), json.loads((STORED / "prior-expected.json").read_text())
    assert model.get_raw_model().digest() == expected["digest"]
    denoised = model.predict({"noisy": np.linspace(0, 1, 48).reshape(1, 3, 4, 4), "sigma": 0.25})
    np.testing.assert_allclose(2 * denoised.ravel() - 1, expected["denoised"], atol=1e-5)
    assert np.isfinite(model.predict({"id": [0, 1]})).all()
