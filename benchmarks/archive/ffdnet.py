"""FFDNet (Zhang, Zuo and Zhang, 2018), told the true noise level, against our blind restoration of the same files."""

import time

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks.archive.tasks import damage, psnr
from pipeline import load_prior
from pipeline.evaluation.metrics import mean_and_interval
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse.solvers import Auto
from pipeline.networks.acceleration.optimise import optimise_for_inference
from pipeline.runtime.devices import reuse_freed_memory

LAYERS, LEAD, MOST_TIME = 12, 0.3, 1.5


@torch.no_grad()
def ffdnet(weights, pixels, levels):
    """The weights were trained on transposed images. Like ours, it runs channels-last."""
    x = torch.tensor(pixels).permute(2, 1, 0)[None] / 255
    width, height = x.shape[2:]
    x = F.pixel_unshuffle(F.pad(x, (0, height % 2, 0, width % 2), "replicate"), 2)
    x = torch.cat([x, torch.full_like(x[:, :1], levels / 255)], dim=1).contiguous(memory_format=torch.channels_last)
    for layer in range(LAYERS):
        x = F.conv2d(x.relu_() if layer else x, weights[f"{layer}.weight"], weights[f"{layer}.bias"], padding=1)
    return 255 * F.pixel_shuffle(x, 2)[0, :, :width, :height].permute(2, 1, 0).numpy()


def compare(data):
    reuse_freed_memory()
    torch.set_num_threads(1)
    weights, cpu = safetensors.torch.load_file(data / "peers" / "ffdnet.safetensors"), torch.device("cpu")
    context = WorkerContext(optimise_for_inference(load_prior("builtin:photo"), cpu), cpu, lambda fraction: None)
    restorer = ImageRestorer(Auto(), None, None, {}, 1, 1, None, 0)
    methods = (
        lambda pixels, levels: ffdnet(weights, pixels, levels),
        lambda pixels, levels: restorer("a", pixels.transpose(2, 0, 1).copy(), None, context).pixels.transpose(1, 2, 0),
    )
    print("| CBSD68 | FFDNet | Ours | Lead | Target | Time over FFDNet's | Target |\n" + "|---" * 7 + "|")
    for levels in (15, 25, 50):
        scores, seconds = ([], []), [0, 0]
        for index, file in enumerate(sorted(data.glob("cbsd68/*"))):
            clean = np.asarray(Image.open(file).convert("RGB"))
            noisy = damage(f"noise {levels}", clean, index, None).pixels
            for side, method in enumerate(methods):
                began, result = time.process_time(), method(noisy, levels)
                seconds[side] += time.process_time() - began
                scores[side].append(psnr(result, clean))
        lead, (_, high) = mean_and_interval(np.subtract(scores[1], scores[0]))
        means = " | ".join(f"{np.mean(each):.2f}" for each in scores)
        cells = f"{lead:+.2f} ± {high - lead:.2f} | +{LEAD} | {seconds[1] / seconds[0]:.2f} | {MOST_TIME}"
        print(f"| σ = {levels} | {means} | {cells} |", flush=True)
