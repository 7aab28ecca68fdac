"""Small restorations whose results the released commit stored in `format-1/golden.npz`.

Run in that commit, `python -m tests.released.golden FILE` made them.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

import pipeline
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Operator
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from tests.support import photograph, small_prior, with_noise

CLEAN = photograph(64, 64)
MEASURED = {
    "identity": "identity",
    "blur": {"kind": "blur", "sigma": 1},
    "downsample": "downsample",
    "mask": "mask",
    "jpeg": "jpeg",
    "saturation": "saturation",
}


def from_python():
    """With a prior of whole images, plain and sharpened, in levels of 255."""
    x = torch.from_numpy(CLEAN[:16, :16] / np.float32(255)).permute(2, 0, 1)[None]
    tensors, noise = {"mask": (torch.arange(256).reshape(1, 16, 16) % 3 == 0).float()}, Gaussian(sigma=0.05)
    for name, settings in MEASURED.items():
        operator = Operator.parse(settings)
        y = noise.corrupt(operator(x, tensors), np.random.default_rng(0))
        problem = Problem(y, operator, noise, tensors, (3, 16, 16))
        for sharpen in (False, True):
            solution = solve(small_prior(), problem, Auto(steps=5, sharpen=sharpen), seed=0, ids=["a"])
            yield f"{name}, sharpened" if sharpen else name, (255 * solution.x[0]).clamp(0, 255).round().byte().numpy()


def from_a_folder(folder):
    """With builtin:photo, and no noise level given."""
    scratch = np.abs(np.subtract(*np.indices((64, 64)))) < 2
    grain = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 30, CLEAN.shape), (0.8, 0.8, 0))
    files = {
        "scans/noise.png": with_noise(CLEAN, 20),
        "scans/grey.png": with_noise(CLEAN[..., 1], 20),
        "scans/grain.png": with_noise(CLEAN + grain, 0),
        "scans/scratch.png": with_noise(CLEAN, 10) * ~scratch[..., None],
        "masks/scratch.png": scratch,
    }
    for name, pixels in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
    places = {"input": folder / "scans", "masks": folder / "masks", "output": folder / "out"}
    pipeline.restore(pipeline.RestoreConfig(**places, precision="fp32", workers=1))
    for file in sorted((folder / "out" / "images").iterdir()):
        yield file.stem, np.asarray(Image.open(file))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        np.savez_compressed(sys.argv[1], **dict(from_python()), **dict(from_a_folder(Path(scratch))))
