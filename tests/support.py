"""Small inputs for tests, made without the product where that matters."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from skimage import data

from pipeline.diffusion.sde import VP
from pipeline.networks.architectures.presets import PRESETS
from pipeline.networks.prior import Prior, PriorConfig

ROOT = Path(__file__).parents[1]
NOISE = json.dumps({"kind": "gaussian", "sigma": 0.05})
_PHOTOGRAPH = data.astronaut()[::4, ::4]


def small_prior(seed=0, classes=()):
    """Near the Gaussian denoiser that a new network is, but with every layer at work."""
    card = PriorConfig(network=PRESETS["tiny"], sde=VP(), prediction="edm", channels=3, size=(16, 16), classes=classes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        network = card.build()
        for weight in network.parameters():
            weight += 0.01 * torch.randn_like(weight)
    return Prior(card, network)


def crop(index, height=16, width=16, channels=3):
    """Part of a photograph, (C, H, W) on [0, 1]."""
    top, left = (index * 7) % (128 - height), (index * 13) % (128 - width)
    return _PHOTOGRAPH[top : top + height, left : left + width, :channels].transpose(2, 0, 1).astype(np.float32) / 255


def png(image):
    file = io.BytesIO()
    pixels = np.rint(image.transpose(1, 2, 0) * 255).astype(np.uint8)
    Image.fromarray(pixels[..., 0] if len(image) == 1 else pixels).save(file, "PNG")
    return file.getvalue()


def pixels(row):
    """A result's image as integers, (C, H, W)."""
    return np.atleast_3d(Image.open(io.BytesIO(row["image"]["bytes"]))).transpose(2, 0, 1).astype(int)


def noisy_row(row_id, index=0, shape=(3, 16, 16), **cells):
    x = crop(index, *shape[1:], shape[0])
    y = x + 0.05 * np.random.default_rng(index).standard_normal(x.shape)
    return {
        "id": row_id,
        "y": y.ravel().tolist(),
        "y_shape": list(shape),
        "noise": NOISE,
        "x": x.ravel().tolist(),
        **cells,
    }


def write_rows(file, rows, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    names = dict.fromkeys(name for row in rows for name in row)
    pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), file, **options)
    return file


def results(output):
    rows = pq.read_table(Path(output) / "results").to_pylist()
    by_id = {row["id"]: row for row in rows}
    assert len(by_id) == len(rows), "an id has two rows"
    return by_id


def snapshot(folder):
    return {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def code_blocks(page, heading):
    """The language and text of each block in one section of the manual."""
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1].split("\n##")[0]
    return re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)


def photograph(height, width):
    """Bytes (H, W, 3), of a photograph that builtin:photo was not trained on."""
    return data.stereo_motorcycle()[0][20 : 20 + height, 480 - width // 2 :][:, :width].copy()


def with_noise(levels, sigma, seed=0):
    noise = sigma * np.random.default_rng(seed).standard_normal(levels.shape)
    return np.rint(levels + noise).clip(0, 255).astype(np.uint8)


def psnr(levels, truth):
    return 10 * np.log10(255**2 / max(np.mean(np.square(np.float64(levels) - truth)), 1e-10))
